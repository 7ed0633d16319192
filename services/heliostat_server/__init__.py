"""Runs services in one process: which ones, with which state folder, and as KubeRay's sidecar."""
