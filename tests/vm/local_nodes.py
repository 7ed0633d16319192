"""Ray's plugin that starts real nodes on this machine."""

from ray._private import accelerators
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

# A node that found a TPU would ask a metadata server about it.
accelerators.get_all_accelerator_resource_names = set

__all__ = ["FakeMultiNodeProvider"]
