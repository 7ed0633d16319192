"""Decides where demand runs and which nodes to launch for it."""
