"""Talking to the Kubernetes API. Only this package and the KubeRay provider import lightkube."""
