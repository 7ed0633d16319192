"""`heliostat llm`: what models need, whether they fit, and the registry."""
