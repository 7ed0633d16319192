"""Formats the services' answers for a terminal or as JSON."""
