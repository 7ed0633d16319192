"""What the autoscaler has learnt outlasts a restart, and `why` shows it."""

import json

import pytest

from heliostat.errors import InvalidInputError
from heliostat.planner.history.node_type import TypeHistory
from heliostat_autoscaler import stored_history
from heliostat_autoscaler.stored_history import read_history, write_history
from heliostat_instances.autoscaler_files import SCALING_HISTORY
from tests.support.waiting import eventually


@pytest.fixture
def file(stack, monkeypatch):
    monkeypatch.setattr(stored_history, "STORE_EVERY_S", 0.05)
    del stack.config["idle_timeout_minutes"]
    stack.write_config()
    (stack.folder / "state").mkdir(exist_ok=True)
    return stack.folder / "state" / SCALING_HISTORY


async def boot_a_node(stack):
    await stack.beat("head", waiting=[(1, {"CPU": 4})])
    await stack.until_states(STARTING=1)
    stack.skew_s += 45
    [instance] = (await stack.fleet()).instances
    await stack.beat(instance.id)
    await stack.until_states(RUNNING=1)


async def learnt(stack):
    await stack.beat("head")
    await stack.until(stack.status, lambda status: status.HasField("plan"), "a plan")
    return (await stack.until(lambda: stack.explain("cpu"), lambda x: x.learnt, "history")).learnt


async def test_boot_time_is_stored(stack, file):
    async with stack.running():
        await boot_a_node(stack)

        async def stored():
            return file.exists() and read_history(file.read_text())["cpu"].boots_s

        [boot_s] = await eventually(stored, "the boot time on disk")
    assert 45 <= boot_s < 100


async def test_stored_history_is_used_and_shown(stack, file):
    file.write_text(write_history({"cpu": TypeHistory(boots_s=(80.0, 90.0, 100.0))}))
    async with stack.running():
        boot, timeout = await learnt(stack)
    assert boot == 'node type "cpu" takes 90 s to boot, going by its last 3 boots'
    assert timeout.startswith('node type "cpu" has an idle timeout of ')


@pytest.mark.parametrize(
    ("text", "cause", "is_replaced"),
    [("{\x00", "damaged", True), (json.dumps({"version": 99}), "version 99", False)],
)
async def test_scaling_goes_on_without_a_file_that_cannot_be_read(
    stack, file, text, cause, is_replaced
):
    file.write_text(text)
    async with stack.running():
        await stack.beat("head")
        await stack.until(stack.status, lambda x: any(cause in w for w in x.warnings), "a warning")
        await boot_a_node(stack)
        await learnt(stack)
        if is_replaced:

            async def replaced():
                return file.read_text() != text

            await eventually(replaced, "a new file")
    assert (file.read_text() != text) == is_replaced


@pytest.mark.parametrize(
    "known",
    [
        '{"boots_s": [NaN]}',
        '{"spending": [0, 0, 0, -1, 0]}',
        '{"gaps": {"needed": 2, "peaks": [[2, 0]]}}',
        '{"gaps": {"ended": [[1, 1, 0, NaN, 0]]}}',
    ],
)
def test_values_that_the_planner_could_not_use_count_as_damage(known):
    with pytest.raises(InvalidInputError, match="damaged"):
        read_history(f'{{"version": 1, "node_types": {{"cpu": {known}}}}}')
