"""Turns YAML, JSON and durations into values, with errors that name the place."""
