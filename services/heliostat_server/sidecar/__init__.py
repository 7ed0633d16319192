"""The entry process of KubeRay's autoscaler container, which keeps `heliostat run` running.

Kubernetes does not restart that container, so this process must outlive whatever goes wrong. It
shares the container's memory limit with what it supervises, and so imports little.
"""
