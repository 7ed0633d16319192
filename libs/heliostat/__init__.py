"""Heliostat, a replacement for Ray's cluster autoscaler.

The public Python surface is the generated gRPC code in `heliostat.api`, and the model registry's
client in `heliostat.client.models`. Every other module, here and in the `heliostat_*` packages, is
internal and may change in any release.
"""
