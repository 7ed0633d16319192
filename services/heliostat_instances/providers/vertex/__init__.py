"""The `vertex` provider: the resource pools of one Ray cluster on Vertex AI."""
