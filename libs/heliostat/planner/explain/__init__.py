"""Puts a plan's reasons into words. Nothing here decides anything."""
