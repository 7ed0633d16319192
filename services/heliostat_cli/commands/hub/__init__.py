"""`heliostat hub`, and its backup and restore."""
