"""Finds what an operator could change to lower the bill. It only advises, and does no I/O.

Start at `advise.py`, which runs the advisers. Each has a file named after its kind of saving.
"""
