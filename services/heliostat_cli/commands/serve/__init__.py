"""`heliostat run` and `heliostat serve`: their flags, and the life of their process."""
