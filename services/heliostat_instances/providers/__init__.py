"""Providers: the things that supply machines."""
