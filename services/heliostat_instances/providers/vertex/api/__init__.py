"""The link to Vertex AI. No other package imports Google's libraries."""
