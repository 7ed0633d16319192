"""Measurements of Heliostat. Run each from the root of the repository, with `python -m`."""
