from pathlib import Path

import pytest

from tests.kubernetes.api_server import CRD, ApiServer
from tests.support.ports import free_port
from tests.support.programs import missing, program


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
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
