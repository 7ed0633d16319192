"""Decides which nodes to remove."""
