"""Ctrl-C during the demo. `test_packaging.py` runs it to its end."""

import contextlib

import pytest

from tests.e2e.demo import Demo
from tests.e2e.processes import HELIOSTAT

pytestmark = pytest.mark.ray

INTERRUPTED = 130


@pytest.fixture
def demo(tmp_path):
    with contextlib.closing(Demo(HELIOSTAT, tmp_path)) as started:
        started.wait_for_gcs()
        yield started


def test_ctrl_c_while_the_head_starts_leaves_nothing_behind(demo):
    demo.press_ctrl_c()
    demo.check_it_ends_cleanly(INTERRUPTED)
    assert "launch" not in demo.output()


def test_ctrl_c_while_workers_run_leaves_nothing_behind(demo):
    demo.wait_for(lambda: "is running" in demo.output(), "a worker to join")
    assert demo.names().count("raylet") >= 2
    demo.press_ctrl_c()
    demo.check_it_ends_cleanly(INTERRUPTED)
    assert "Interrupted" in demo.output()
