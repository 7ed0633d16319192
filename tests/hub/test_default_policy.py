"""The hub's `--policy` file never turns into "no defaults" by accident."""

import asyncio
import contextlib

import pytest

from heliostat.config.followed_files import POLL_S
from heliostat.errors import InvalidInputError
from heliostat_telemetry.hub.default_policy import DefaultPolicy

pytestmark = pytest.mark.virtual_time

GOOD = "rates: {cpu: 0.02}\n"
each_fault = pytest.mark.parametrize(
    ("text", "words"),
    [
        ("rates: {cpu: ", "line 1"),
        ("", "write {}"),
        ("max_price_per_hour: 1", "a hub shares only"),
        ('"\\ud800": 1', "policy.yaml"),
        (None, "policy.yaml"),
    ],
)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "policy.yaml").write_text(GOOD)
    return tmp_path / "policy.yaml"


@contextlib.asynccontextmanager
async def following(path, state_dir):
    policy = DefaultPolicy(path, state_dir)
    task = asyncio.create_task(policy.run())
    await asyncio.sleep(POLL_S)
    yield policy
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def edit(path, text):
    path.unlink() if text is None else path.write_text(text)
    await asyncio.sleep(4 * POLL_S)


@each_fault
async def test_bad_edit_keeps_the_last_good_policy_even_across_a_restart(path, text, words):
    async with following(path, path.parent) as policy:
        await edit(path, text)
        assert (policy.text, words.encode() in policy.problem.encode()) == (GOOD, True)
    async with following(path, path.parent) as policy:
        assert (policy.text, words in policy.problem) == (GOOD, True)
        await edit(path, GOOD)
        assert (policy.text, policy.problem) == (GOOD, "")
        await edit(path, "{}")
        assert (policy.text, policy.problem) == ("{}", "")


@each_fault
async def test_hub_with_no_good_copy_does_not_start_on_a_bad_file(path, text, words):
    await edit(path, text)
    with pytest.raises(InvalidInputError) as refusal:
        DefaultPolicy(path, path.parent)
    assert words in str(refusal.value)


async def test_hub_that_is_given_no_file_forgets_its_copy(path):
    async with following(path, path.parent):
        pass
    async with following(None, path.parent) as policy:
        assert (policy.text, policy.problem) == ("", "")
    await edit(path, "")
    with pytest.raises(InvalidInputError):
        DefaultPolicy(path, path.parent)
