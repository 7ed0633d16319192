"""`heliostat adopt` and `unadopt`: swap the autoscaler of a RayCluster that is running."""
