import contextlib

import pytest

from tests.kubernetes.api_server import CRD, ApiServer
from tests.kubernetes.provider_rig import KubeRayHarness
from tests.kubernetes.scaled_cluster import ScaledCluster
from tests.support.ports import free_port
from tests.support.programs import missing, program


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "api_server" in item.fixturenames:
            item.add_marker(pytest.mark.kubernetes)


@pytest.fixture(scope="session")
def api_server(tmp_path_factory):
    """Shared: a test that stops it must start it again."""
    if not CRD.exists():
        missing(f"copy ray-operator/config/crd/bases/{CRD.name} from KubeRay to {CRD.parent}")
    with ApiServer(
        tmp_path_factory.mktemp("kubernetes"),
        etcd=program("etcd"),
        kube_apiserver=program("kube-apiserver"),
        crd=CRD,
        ports=[free_port() for _ in range(3)],
    ) as server:
        yield server


@pytest.fixture
def namespace(api_server):
    return api_server.new_namespace()


@pytest.fixture
async def start(api_server, namespace, tmp_path, monkeypatch):
    """Starts a RayCluster, and returns its harness and a provider."""
    async with contextlib.AsyncExitStack() as stack:

        async def started(poll_s=0, **options):
            rig = KubeRayHarness(api_server, namespace, tmp_path, monkeypatch, **options)
            provider = await stack.enter_context(rig).connect(poll_s)
            stack.push_async_callback(provider.close)
            return rig, provider

        yield started


@pytest.fixture
def scaled(api_server, namespace, tmp_path, monkeypatch):
    return ScaledCluster(api_server, namespace, tmp_path, monkeypatch)
