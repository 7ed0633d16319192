"""Logs, traces and events. None of them can hold up or fail a decision."""
