"""The read-only provider, over a real state service that is fed by heartbeats."""

import contextlib
import itertools
import time
from unittest import mock

import pytest

from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.errors import UnavailableError
from heliostat.feeds.snapshot import SnapshotFeed
from heliostat_instances.providers.read_only import ReadOnlyProvider
from heliostat_state.service import StateService
from tests.providers.contract import Harness, ProviderContract
from tests.support.hosting import hosted

pytestmark = pytest.mark.virtual_time


class ReadOnlyHarness(Harness):
    def __init__(self, peer):
        self._peer = peer
        self._serials = itertools.count()

    async def connect(self):
        return ReadOnlyProvider(SnapshotFeed(self._peer, time.time))

    async def add_instance(self, node_type):
        name = f"{node_type}-{next(self._serials)}"
        beat = state_pb2.HeartbeatRequest(node_id=name, instance_id=name, node_type=node_type)
        await self._peer.call(state_pb2_grpc.StateServiceStub(self._peer.channel).Heartbeat, beat)

    @contextlib.contextmanager
    def broken_listing(self):
        with mock.patch.object(self._peer, "call", side_effect=UnavailableError("it is down")):
            yield


class TestReadOnlyProvider(ProviderContract):
    @pytest.fixture
    async def harness(self):
        async with hosted(lambda _: [StateService(None)]) as peer:
            yield ReadOnlyHarness(peer)
