"""The cluster service: whole clusters, created, resized and deleted through a backend."""
