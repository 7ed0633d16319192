"""A folder to put on `PYTHONPATH`, so that Python loads its `sitecustomize` as it starts."""
