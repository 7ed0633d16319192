"""The provider contract, through Ray's own AWS plugin, which by default stops and reuses."""

import contextlib

import pytest

from heliostat_instances.providers.ray_plugin import launches, listing
from tests.providers.contract import Harness, ProviderContract
from tests.vm.site import connect, write_config


class AwsHarness(Harness):
    def __init__(self, ec2, state, folder):
        self._ec2, self._state = ec2, state
        self._config = write_config(ec2, folder, small={}, large={})

    async def connect(self):
        return connect(self._config, self._state)

    @contextlib.contextmanager
    def broken_listing(self):
        self._ec2.errors["DescribeInstances"] = "UnauthorizedOperation", "You may not."
        yield
        self._ec2.errors.clear()


class TestAwsPlugin(ProviderContract):
    @pytest.fixture
    def harness(self, ec2, state_peer, tmp_path, monkeypatch):
        monkeypatch.setattr(listing, "QUIET_POLL_S", 0)
        monkeypatch.setattr(launches, "LISTED_WITHIN_S", 1)
        return AwsHarness(ec2, state_peer, tmp_path)
