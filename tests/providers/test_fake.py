"""The provider that other tests rely on keeps the same contract as the real ones."""

import contextlib

import pytest

from heliostat.model.provider import Phase
from tests.providers.contract import Harness, ProviderContract
from tests.support.fake_provider import FakeCloud, FakeProvider

pytestmark = pytest.mark.virtual_time


class FakeHarness(Harness):
    def __init__(self):
        self.cloud = FakeCloud()

    async def connect(self):
        return FakeProvider(self.cloud)

    async def crash(self, instance_id):
        self.cloud.set_phase(instance_id, Phase.EXITED, "it crashed")

    @contextlib.contextmanager
    def broken_listing(self):
        self.cloud.listing_fails = True
        yield
        self.cloud.listing_fails = False


class TestFakeProvider(ProviderContract):
    @pytest.fixture
    def harness(self):
        return FakeHarness()
