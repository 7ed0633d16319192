"""Heliostat, a replacement for Ray's cluster autoscaler.

The public Python surface is the generated gRPC code in `heliostat.api`, the clients that
`heliostat.client` exports, its modules `clusters` and `models`, and `heliostat.errors`. Every other
module, here and in the `heliostat_*` packages, is internal and may change in any release.
"""
