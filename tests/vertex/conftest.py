import pytest


@pytest.fixture(autouse=True)
def _no_credentials(monkeypatch, tmp_path):
    def refuse(*args, **kwargs):
        raise AssertionError("a test looked for Google's credentials")

    monkeypatch.setenv("NO_GCE_CHECK", "true")
    # In a subprocess, a search ends at this file, which does not exist.
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "no-credentials.json"))
    monkeypatch.delenv("HELIOSTAT_VERTEX_ENDPOINT", raising=False)
    monkeypatch.setattr("google.auth.default", refuse)


@pytest.fixture
def vertex(monkeypatch):
    from tests.vertex.standin import VertexStandIn

    standin = VertexStandIn()
    monkeypatch.setenv("HELIOSTAT_VERTEX_ENDPOINT", standin.address)
    yield standin
    standin.close()


@pytest.fixture
async def backend(vertex):
    from heliostat_instances.providers.vertex.clusters.backend import VertexBackend

    made = VertexBackend()
    yield made
    await made.close()


@pytest.fixture
async def site(vertex, tmp_path, monkeypatch):
    from heliostat_instances.providers.vertex import provider
    from tests.vertex.scaling import Site

    monkeypatch.setattr(provider, "QUIET_POLL_S", 0.1)
    opened = Site(vertex, tmp_path)
    yield opened
    await opened.stop()
    assert not opened.nodes.drained, "a drain would leave a machine without Ray"
