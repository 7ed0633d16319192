"""Launch calls and listings that are late, lost, hung or refused."""

import asyncio
import contextlib
import json

import pytest
from structlog.testing import capture_logs

from heliostat.errors import InvalidInputError, TimedOutError, UnsupportedError
from heliostat.model.provider import GroupChange
from heliostat_instances.providers.ray_plugin import launches, listing, pending_launches
from tests.providers.contract import (
    Harness,
    change,
    observe_until,
    populate,
    settled,
    targets,
    workers,
)
from tests.support.waiting import eventually
from tests.vm.site import ask, connect, polls, write_config


async def refusal(provider):
    seen = await observe_until(provider, lambda seen: seen.refused, "a refusal")
    assert seen.refused == {"small"}
    return seen.delays["small"]


async def test_launch_counts_until_a_late_listing_shows_it(fake, vm_provider):
    fake.lists_late = True
    await ask(vm_provider, small=2)
    await eventually(lambda: len(fake.hidden) == 2, "the machines")
    seen = await polls(vm_provider, fake)
    assert (workers(seen), targets(seen), seen.refused) == (set(), {"small": 2}, set())
    await ask(vm_provider, small=2)
    fake.hidden.pop()
    assert targets(await settled(vm_provider, small=1)) == {"small": 2}
    fake.hidden.pop()
    assert targets(await settled(vm_provider, small=2)) == {"small": 2}
    assert fake.launches == [("small", 2)]


async def test_new_machine_outlasts_a_flicker_but_not_a_long_absence(
    fake, vm_provider, monkeypatch
):
    new = workers(await populate(Harness, vm_provider, small=1))
    fake.hidden |= new
    assert workers(await polls(vm_provider, fake)) == new
    monkeypatch.setattr(launches, "LISTED_WITHIN_S", 0)
    assert targets(await vm_provider.observe()) == {}


async def test_machine_whose_tags_cannot_be_read_is_not_taken_for_gone(fake, vm_provider):
    adopted = fake.add("small")
    await settled(vm_provider, small=1)
    fake.unreadable.add(adopted)
    seen = await polls(vm_provider, fake)
    assert workers(seen) == {adopted}
    assert seen.warnings == (f"cannot read the machine {adopted}: try again later",)


async def test_lost_answer_is_waited_for_and_is_no_refusal(fake, vm_provider):
    fake.lists_late, fake.lost_answer = True, ConnectionResetError("connection reset")
    await ask(vm_provider, small=2)
    await observe_until(vm_provider, lambda s: "reset" in s.delays["small"], "the failure")
    seen = await polls(vm_provider, fake)
    assert (targets(seen), seen.refused) == ({"small": 2}, set())
    fake.hidden.clear()
    seen = await settled(vm_provider, small=2)
    assert (targets(seen), seen.delays, fake.launches) == ({"small": 2}, {}, [("small", 2)])


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Quota 'CPUS' exceeded. Limit: 8.0 in region us-west1."),
        RuntimeError("ZONE_RESOURCE_POOL_EXHAUSTED"),
        RuntimeError("(SkuNotAvailable) The requested size is not available"),
    ],
    ids=["quota", "gcp", "azure"],
)
async def test_refusal_is_not_waited_for_and_can_be_taken_back(fake, vm_provider, error):
    fake.refusal = error
    await ask(vm_provider, small=1)
    assert await refusal(vm_provider) == str(error)
    await ask(vm_provider, small=0)
    fake.refusal = None
    assert not (await populate(Harness, vm_provider, small=1)).refused


async def test_plugin_that_exits_ends_only_its_call(fake, vm_provider, monkeypatch):
    monkeypatch.setattr(launches, "LISTED_WITHIN_S", 0)
    fake.refusal = SystemExit(1)
    await ask(vm_provider, small=1)
    assert "exit" in (await refusal(vm_provider)).lower()


async def test_plugin_that_makes_nothing_in_silence_is_given_up_on(fake, vm_provider, monkeypatch):
    monkeypatch.setattr(launches, "LISTED_WITHIN_S", 0.2)
    fake.makes_nothing = True
    await ask(vm_provider, small=1)
    assert "no machine was listed within" in await refusal(vm_provider)
    assert len(fake.launches) == 1


async def test_other_types_go_on_beside_a_slow_call(fake, vm_provider):
    fake.held.add("small")
    await ask(vm_provider, small=1)
    await eventually(lambda: fake.launches, "the call")
    assert targets(await populate(Harness, vm_provider, large=1)) == {"small": 1, "large": 1}


async def test_hung_call_bars_its_type_until_it_returns(fake, vm_provider, monkeypatch):
    monkeypatch.setattr(launches, "CALL_TIMEOUT_S", 0.1)
    monkeypatch.setattr(launches, "LISTED_WITHIN_S", 0.1)
    fake.held.add("small")
    await ask(vm_provider, small=1)
    assert "has not returned" in await refusal(vm_provider)
    await ask(vm_provider, small=0)
    await ask(vm_provider, small=1)
    assert await refusal(vm_provider) == "an earlier launch call still hangs"
    await ask(vm_provider, small=0)
    fake.release()
    assert targets(await settled(vm_provider, small=1)) == {"small": 1}
    assert len(fake.launches) == 1
    await polls(vm_provider, fake)
    await populate(Harness, vm_provider, small=2)


async def test_calls_are_bounded_and_those_not_yet_sent_can_be_taken_back(fake, vm_provider):
    fake.held.add("small")
    await ask(vm_provider, small=260)
    await eventually(lambda: len(fake.launches) >= 10, "the first calls")
    await polls(vm_provider, fake)
    assert fake.launches == [("small", 20)] * 10
    await ask(vm_provider, small=205)
    fake.release()
    assert targets(await settled(vm_provider, small=205)) == {"small": 205}
    assert fake.launches[10:] == [("small", 5)]


async def test_foreground_launch_makes_one_call_at_a_time(fake, state_peer, tmp_path):
    config = write_config(fake, tmp_path, provider={"foreground_node_launch": True}, small={})
    async with contextlib.AsyncExitStack() as stack:
        provider = connect(config, state_peer)
        stack.push_async_callback(provider.close)
        fake.held.add("small")
        await ask(provider, small=21)
        await eventually(lambda: fake.launches, "the first call")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(listing, "PATIENCE_S", 0.05)
            for _ in range(5):
                assert targets(await provider.observe()) == {"small": 21}
        assert len(fake.launches) == 1
        fake.release()
        await settled(provider, small=21)


async def test_hung_listing_is_an_error_and_the_next_one_works(fake, vm_provider, monkeypatch):
    fake.add("small")
    fake.held.add("list")
    with monkeypatch.context() as patch:
        patch.setattr(listing, "FIRST_PATIENCE_S", 0.2)
        patch.setattr(listing, "CALL_TIMEOUT_S", 0.1)
        with pytest.raises(TimedOutError, match="has not listed its machines"):
            await vm_provider.observe()
    await eventually(lambda: fake.listings, "the hung call")
    # Without a notice, so that the first call stays hung.
    fake.held.clear()
    assert targets(await vm_provider.observe()) == {"small": 1}


@pytest.mark.parametrize("alone", [False, True], ids=["threads", "foreground"])
async def test_plugin_object_that_is_stuck_is_made_again(
    fake, state_peer, tmp_path, monkeypatch, alone
):
    monkeypatch.setattr(listing, "PATIENCE_S", 0.05)
    monkeypatch.setattr(launches, "CALL_TIMEOUT_S", 0.1)
    monkeypatch.setattr(launches, "LISTED_WITHIN_S", 0.1)
    fake.locks = True
    config = write_config(fake, tmp_path, provider={"foreground_node_launch": alone}, small={})
    async with contextlib.AsyncExitStack() as stack:
        provider = connect(config, state_peer)
        stack.push_async_callback(provider.close)
        fake.held.add("small")
        await ask(provider, small=1)
        await eventually(lambda: fake.launches, "the call that takes the lock and hangs")
        # Without a notice, so that this call stays hung.
        fake.held.clear()
        with monkeypatch.context() as patch:
            patch.setattr(listing, "CALL_TIMEOUT_S", 0.3)
            with pytest.raises(TimedOutError, match="has not listed"):
                await observe_until(provider, lambda _: False, "the listing to be given up")
        assert "has not returned" in await refusal(provider)
        await ask(provider, small=0)
        assert targets(await populate(Harness, provider, small=1)) == {"small": 1}


async def test_slow_listing_is_taken_when_it_comes(fake, vm_provider, monkeypatch):
    monkeypatch.setattr(listing, "PATIENCE_S", 0.01)
    await vm_provider.observe()
    fake.held.add("list")
    fake.add("small")
    asked = fake.listings + 1
    await observe_until(vm_provider, lambda _: fake.listings == asked, "the slow call")
    for _ in range(5):
        assert targets(await vm_provider.observe()) == {}
    assert fake.listings == asked
    fake.release()
    await settled(vm_provider, small=1)


async def test_machine_that_is_reused_with_its_old_tags_fills_the_launch(fake, vm_provider):
    fake.reuses = True
    (machine,) = workers(await populate(Harness, vm_provider, small=1))
    fake.machines[machine]["ray-launch-config"] = "an earlier one"
    await observe_until(vm_provider, lambda s: s.instances[-1].outdated, "it to be outdated")
    await change(vm_provider, Harness.spec, small=GroupChange(1, (machine,)))
    await eventually(lambda: fake.stopped, "the machine to stop")
    await observe_until(vm_provider, lambda _: len(fake.launches) == 2, "its replacement")
    seen = await settled(vm_provider, small=1)
    assert (workers(seen), targets(seen), seen.delays) == ({machine}, {"small": 1}, {})
    # The plugin would only hand it back again.
    assert not seen.instances[-1].outdated
    assert seen.instances[-1].setting_up


async def test_observing_changes_nothing(fake, state_peer, tmp_path):
    for status in ("uninitialized", "update-failed", "up-to-date"):
        fake.machines[fake.add("small")] |= {"ray-node-status": status, "ray-launch-config": "old"}
    config = write_config(fake, tmp_path, provider={"disable_node_updaters": False}, small={})
    provider = connect(config, state_peer)
    assert targets(await polls(provider, fake)) == {"small": 3}
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(provider.wait_for_change(), 0.2)
    await provider.close()
    assert fake.launches == fake.deletions == fake.retags == []
    assert {path.name for path in tmp_path.iterdir()} <= {config.name, "launches.lock"}


async def test_launch_of_an_earlier_run_is_waited_for_only_so_long(
    fake, vm_provider, tmp_path, monkeypatch
):
    monkeypatch.setattr(launches, "LISTED_WITHIN_S", 0.3)
    stored = {"version": 1, "launches": {"earlier": {"node_type": "small", "count": 2}}}
    (tmp_path / pending_launches.FILE_NAME).write_text(json.dumps(stored))
    assert targets(await vm_provider.observe()) == {"small": 2}
    seen = await observe_until(vm_provider, lambda seen: not targets(seen), "the wait to end")
    assert (seen.refused, fake.launches) == (set(), [])


async def test_ledger_of_a_newer_version_is_refused_and_left_as_it_is(vm_provider, tmp_path):
    (path := tmp_path / pending_launches.FILE_NAME).write_text(
        text := '{"version": 2, "launches": []}'
    )
    with pytest.raises(InvalidInputError, match=r"has version 2.*upgrade Heliostat"):
        await vm_provider.observe()
    await vm_provider.close()
    assert path.read_text() == text


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1, "launches": 3}'])
async def test_damaged_ledger_is_a_warning_that_outlasts_the_next_launch(
    vm_provider, tmp_path, text
):
    (tmp_path / pending_launches.FILE_NAME).write_text(text)
    with capture_logs() as logs:
        seen = await populate(Harness, vm_provider, small=1)
    assert targets(seen) == {"small": 1}
    assert json.loads((tmp_path / pending_launches.FILE_NAME).read_text())["revision"]
    assert "launches.json is damaged" in " ".join(seen.warnings)
    assert [log["event"] for log in logs].count("launches_not_read") == 1


async def test_ledger_that_cannot_be_written_is_a_warning(vm_provider, tmp_path):
    (tmp_path / "launches.partial").mkdir()
    seen = await populate(Harness, vm_provider, small=1)
    assert "could buy twice" in " ".join(seen.warnings)


@pytest.mark.parametrize(
    ("module", "error", "words"),
    [
        ("tests.vm.plugin.Batching", UnsupportedError, "BatchingNodeProvider"),
        ("tests.vm.absent.Plugin", InvalidInputError, "cannot load the external plugin.*absent"),
    ],
    ids=["batching", "absent"],
)
async def test_unusable_plugin_is_refused(fake, state_peer, tmp_path, module, error, words):
    with pytest.raises(error, match=words):
        connect(write_config(fake, tmp_path, provider={"module": module}, small={}), state_peer)
