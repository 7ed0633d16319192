"""The Vertex AI provider, through Google's client, on the stand-in and a real state service."""

import asyncio
import contextlib
import time

import pytest

from heliostat.feeds.snapshot import SnapshotFeed
from heliostat_instances.providers.factory import make_provider, make_source
from heliostat_instances.providers.vertex import provider
from heliostat_state.service import StateService
from tests.providers.contract import LARGE, SMALL, Harness, ProviderContract
from tests.support.hosting import hosted
from tests.vertex.site import HEAD, Nodes, pool, resource, write_config

pytestmark = pytest.mark.virtual_time

OPERATION_S = 0.3


class VertexHarness(Harness):
    def __init__(self, peer, vertex, folder):
        self._peer, self._vertex, self._folder = peer, vertex, folder
        self._config = write_config(folder / "cluster.yaml", {SMALL: {}, LARGE: {}})

    async def connect(self):
        source = make_source(self._config, None, None)
        return make_provider(source, None, self._folder, SnapshotFeed(self._peer, time.time))

    @contextlib.contextmanager
    def broken_listing(self):
        self._vertex.outage = True
        yield
        self._vertex.outage = False


async def finish_slowly(vertex):
    while True:
        was_pending = bool(vertex.pending)
        await asyncio.sleep(OPERATION_S if was_pending else 0.02)
        if was_pending:
            vertex.finish()


class TestVertexProvider(ProviderContract):
    @pytest.fixture
    async def harness(self, vertex, tmp_path, monkeypatch):
        monkeypatch.setattr(provider, "QUIET_POLL_S", 0)
        # The contract begins with no workers, which a real pool cannot have.
        empty = pool(SMALL, "e2-standard-2", 0), pool(LARGE, "e2-standard-4", 0)
        vertex.store(resource(pool(HEAD, "n1-standard-16", 1), *empty))
        vertex.hold = True
        async with hosted(lambda _: [StateService(None)]) as peer:
            nodes = Nodes(peer, vertex, {SMALL: {"CPU": 2}, LARGE: {"CPU": 4}})
            await nodes.beat()
            tasks = [asyncio.create_task(each) for each in (nodes.run(), finish_slowly(vertex))]
            yield VertexHarness(peer, vertex, tmp_path)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
