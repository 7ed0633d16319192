"""The node keeps to itself. The `node` fixture also compares the host before and after."""

from tests.kubelet import cache, host
from tests.kubelet.images import RAY_IMAGE
from tests.kubelet.node import until
from tests.kubelet.ray_cluster import is_ready


def routed(table):
    """The first number of each destination in /proc/net/route, where 0 is the default route."""
    return {int(line.split()[1], 16).to_bytes(4, "little")[0] for line in table.splitlines()[1:]}


def test_no_route_leads_out_of_the_cluster_and_ray_looks_for_none(namespace):
    namespace.kubectl("run", "ray", f"--image={RAY_IMAGE}")
    until(lambda: is_ready(namespace.pods()["ray"]), "the pod to run")

    def inside(line):
        return namespace.exec("ray", "ray", "bash", "-c", line).stdout

    assert routed(inside("cat /proc/net/route")) == {10}
    assert routed(cache.run("cat", "/proc/net/route")) == {10}
    switches = "$RAY_USAGE_STATS_ENABLED $RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
    printed = inside(f"echo {switches}; cat ~/ray_bootstrap_config.yaml")
    assert printed == "0 0\nprovider: {type: local}\n"
    assert not host.traces(namespace.node.folder)["mounts"]
