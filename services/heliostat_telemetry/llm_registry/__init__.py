"""The model registry: the LLM deployments of a cluster, their usage tags and their needs."""
