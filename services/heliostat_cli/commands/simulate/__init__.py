"""`heliostat simulate`: its runs, and their results in each form."""
