"""The read-only web page: a gRPC client of one Heliostat or of a hub."""
