"""Ray clusters on Vertex AI, as users describe them. Nothing here imports Google's libraries."""
