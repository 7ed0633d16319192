"""Clusters on Vertex AI. Only `backend` calls anybody; the rest turns data into data."""
