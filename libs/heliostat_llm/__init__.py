"""Serve LLM deployments: what they are, what they need, and whether a cluster can hold them."""
