"""Lets `python -m heliostat_cli` stand in for `heliostat`."""

from heliostat_cli.main import main

main()
