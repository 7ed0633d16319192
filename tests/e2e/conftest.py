import contextlib

import pytest

pytest.register_assert_rewrite("tests.e2e.cluster", "tests.e2e.demo")

from heliostat_instances.providers.process.head import LocalHead  # noqa: E402
from tests.e2e.cluster import Cluster  # noqa: E402


@pytest.fixture(scope="module")
def head():
    with LocalHead() as shared:
        yield shared


@pytest.fixture
def cluster(head, tmp_path):
    with contextlib.closing(Cluster(head, tmp_path)) as opened:
        yield opened
