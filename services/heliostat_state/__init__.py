"""The state service: what the cluster has and what it is waiting for.

It has two sources. `gcs` mirrors a real GCS, and `heartbeats` stands in for one. A GCS can only
send its whole state, so each reply is compared with the last, and readers can ask for the nodes
that changed. A read writes nothing to the GCS, and a read after a write shows that write.

Ray's own read calls cannot say that an answer is stale, so they are UNAVAILABLE unless it is fresh.
"""
