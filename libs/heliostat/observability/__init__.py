"""Logs, traces and lasting troubles. None of them can hold up or fail a decision."""
