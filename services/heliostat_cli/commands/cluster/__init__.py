"""`heliostat cluster`: whole clusters, locally and on Vertex AI."""
