"""The `heliostat` command. It is the only package that imports the services."""
