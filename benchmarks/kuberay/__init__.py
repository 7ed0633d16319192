"""What the KubeRay sidecar costs on a large RayCluster."""
