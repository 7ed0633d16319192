import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kubelet import node as real_node
from tests.kubelet.namespace import Namespace
from tests.kubernetes.api_server import CRD
from tests.support.programs import missing


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.kubelet)
            # The first test's fixtures may have to download and build everything.
            item.add_marker(pytest.mark.timeout(600, func_only=True))
    # Once the cluster has started, the process stays in its network, so the others go first.
    items.sort(key=lambda item: bool(item.get_closest_marker("kubelet")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when == "call" and "namespace" in item.funcargs:
        report.sections.append(("Pods", item.funcargs["namespace"].describe()))
    return report


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    """The cluster. While it runs, the tests are in its network and can reach nothing else."""
    if sys.platform != "linux" or os.geteuid() != 0:
        missing("a kubelet needs root on Linux")
    trial = subprocess.run(["unshare", "--mount", "--net", "true"], capture_output=True, text=True)
    if trial.returncode:
        missing(f"a kubelet needs namespaces of its own: {trial.stderr.strip()}")
    if not shutil.which("apt-get"):
        missing("containerd and buildah come from Debian 12, and apt-get is not installed")
    if sys.version_info[:2] != (3, 11):
        missing("pods run this environment's Ray with Debian 12's Python, so it must be 3.11")
    if not CRD.exists():
        missing(f"copy ray-operator/config/crd/bases/{CRD.name} from KubeRay to {CRD.parent}")
    with real_node.running(tmp_path_factory.mktemp("node")) as running:
        yield running


@pytest.fixture
def namespace(node):
    namespace = Namespace(node)
    try:
        with namespace.operator:
            yield namespace
    finally:
        namespace.delete()
        node.set_gpus(0)
