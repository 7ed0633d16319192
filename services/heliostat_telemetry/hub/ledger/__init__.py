"""The hub's costs: a copy of each cluster's ledger, and rollups that answer for many at once."""
