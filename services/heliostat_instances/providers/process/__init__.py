"""Real Ray nodes as local processes.

This file imports nothing, because every node's helper processes load it.
"""
