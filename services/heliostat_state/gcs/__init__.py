"""The source that mirrors a real GCS."""
