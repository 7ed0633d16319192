"""The warning about a Ray that is newer than any tested."""

import re

import pytest
from structlog.testing import capture_logs

from heliostat.ray_versions import NEWEST_TESTED, untested_warning
from tests.support.programs import ROOT

MAJOR, MINOR = NEWEST_TESTED


def test_newest_tested_ray_is_the_pinned_one():
    pinned = re.search(r"^ray==(\d+)\.(\d+)\.", (ROOT / "constraints.txt").read_text(), re.M)
    assert tuple(map(int, pinned.groups())) == NEWEST_TESTED


@pytest.mark.parametrize(
    ("version", "warns"),
    [
        ("2.47.1", False),
        ("2.9.0", False),
        (f"{MAJOR}.{MINOR}.7", False),
        ("", False),
        (f"{MAJOR}.{MINOR + 1}.0rc0", True),
        ("2.100.0", True),
        ("3.0.0.dev0", True),
    ],
)
def test_only_a_later_minor_release_is_warned_about(version, warns):
    assert bool(untested_warning(version)) == warns


async def test_newer_ray_is_logged_once_and_shown_in_status_while_it_runs(gcs, stack):
    def warns(status):
        return any("runs Ray 2.999" in each for each in status.warnings)

    gcs.ray_version = "2.999.0"
    with capture_logs() as logs:
        async with stack.running(mirror=gcs.address):
            await stack.until(stack.status, warns, "the warning")
            gcs.restart(keeping_storage=True)
            await gcs.polled()
            gcs.ray_version = "2.47.1"
            gcs.restart(keeping_storage=False)
            await stack.until(stack.status, lambda status: not warns(status), "it to go")
    assert [each["event"] for each in logs].count("ray_not_tested") == 1
