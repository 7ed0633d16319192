"""Reports to a hub, from the ledger, the history and the model registry. It has no outbox."""
