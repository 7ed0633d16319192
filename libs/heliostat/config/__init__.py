"""Reading the files that users already have, and Heliostat's own policy."""
