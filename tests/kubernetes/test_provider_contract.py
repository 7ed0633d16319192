"""The KubeRay provider against the real API server, with no more than the default Role."""

import pytest

from tests.kubernetes.provider_rig import KubeRayHarness
from tests.providers.contract import ProviderContract


class TestKubeRay(ProviderContract):
    @pytest.fixture
    def harness(self, api_server, namespace, tmp_path, monkeypatch):
        with KubeRayHarness(api_server, namespace, tmp_path, monkeypatch) as harness:
            yield harness
