"""What is known of the use of left-overs, although Ray keeps only its newest task records."""

import asyncio
import time

import pytest

from heliostat.api.ray.v1 import gcs_pb2
from heliostat_state.gcs.holders import last_calls
from heliostat_state.gcs.holders.last_calls import DROPPED, MAY_STILL_RUN, NOT_RECORDED, TOO_MANY
from tests.state import work
from tests.state.stand_in import WORKER
from tests.state.work import add_actor, add_call, add_group, add_job, finish_tasks

FORGOTTEN = None, ""


@pytest.fixture
def use(mirror):
    """The last call and the doubt of each left-over, by its name."""

    async def by_name():
        await asyncio.sleep(3)
        found = (await mirror.holders(left_over=True)).holders
        return {each.name: (each.last_call_s, each.last_call_doubt) for each in found}

    return by_name


@pytest.fixture
def ended(gcs):
    return add_job(gcs, ended_s=time.time() - 60)


def detached(gcs, job, name="model"):
    return add_actor(gcs, job, WORKER, name=name, detached=True, since_s=time.time() - 100)


def pool(gcs, job, name="pool"):
    return add_group(gcs, job, [(WORKER, {"CPU": 0.5})], name=name, detached=True)


def about(time_s):
    return pytest.approx(time_s, abs=3, rel=0)


async def stay_busy(gcs):
    """The GCS's records are replaced three times over, each time in under a minute."""
    job = add_job(gcs)
    for _ in range(15):
        finish_tasks(gcs, job, 30, keep=150)
        await asyncio.sleep(10)


async def test_use_is_remembered_though_nobody_asked_while_it_was_on_record(gcs, use, ended):
    called, used = detached(gcs, ended), pool(gcs, ended)
    detached(gcs, ended, "forgotten")
    pool(gcs, ended, "unused")
    await stay_busy(gcs)
    add_call(gcs, called, then_s := time.time())
    finish_tasks(gcs, add_job(gcs), 1, group=used)
    await stay_busy(gcs)
    assert not any(each.task_info.actor_id for each in gcs.tasks)
    assert await use() == {
        "model": (about(then_s), ""),
        "pool": (about(then_s), ""),
        "forgotten": FORGOTTEN,
        "unused": FORGOTTEN,
    }


async def test_what_a_long_and_busy_job_leaves_is_surely_forgotten(gcs, use):
    job = add_job(gcs)
    detached(gcs, job, "")
    group = pool(gcs, job)
    await asyncio.sleep(40)
    finish_tasks(gcs, job, 500, keep=150, group=group)
    await stay_busy(gcs)
    work.end_job(job)
    await stay_busy(gcs)
    assert await use() == {"": FORGOTTEN, "pool": FORGOTTEN}


async def test_new_left_overs_are_sure_at_once_on_a_cluster_that_has_dropped_records(gcs, use):
    finish_tasks(gcs, job := add_job(gcs), 500, keep=150)
    detached(gcs, job)
    pool(gcs, job)
    await asyncio.sleep(1)
    work.end_job(job)
    assert await use() == {"model": FORGOTTEN, "pool": FORGOTTEN}


async def test_records_dropped_unseen_are_a_doubt_for_a_while(gcs, use, ended, monkeypatch):
    monkeypatch.setattr(last_calls, "CALLED_LATELY_S", 100)
    detached(gcs, ended)
    pool(gcs, ended)
    assert await use() == {"model": FORGOTTEN, "pool": FORGOTTEN}
    finish_tasks(gcs, add_job(gcs), 500, keep=150)
    for _ in range(2):
        assert await use() == {"model": (None, DROPPED), "pool": (None, TOO_MANY)}
    await stay_busy(gcs)
    assert await use() == {"model": FORGOTTEN, "pool": FORGOTTEN}


async def test_actor_whose_constructor_has_not_ended_is_in_no_doubt(gcs, use, ended):
    detached(gcs, ended)
    reached = gcs.tasks[-1].state_updates.state_ts_ns
    reached[gcs_pb2.TaskStateUpdate.RUNNING] = reached.pop(gcs_pb2.TaskStateUpdate.FINISHED)
    assert await use() == {"model": FORGOTTEN}


async def test_restart_of_the_gcs_is_a_doubt(gcs, use, ended):
    detached(gcs, ended)
    pool(gcs, ended)
    await use()
    gcs.tasks.clear()
    add_job(gcs)
    assert await use() == {"model": (None, DROPPED), "pool": (None, TOO_MANY)}


async def test_actor_without_task_events_is_told_from_one_whose_records_were_dropped(
    gcs, use, ended, monkeypatch
):
    monkeypatch.setattr(last_calls, "CALLED_LATELY_S", 100)
    for name in ("quiet", "model"):
        detached(gcs, ended, name)
        gcs.creations[name] = {"enable_task_events": name == "model"}
    finish_tasks(gcs, add_job(gcs), 500, keep=150)
    assert await use() == {"quiet": (None, NOT_RECORDED), "model": (None, DROPPED)}
    await stay_busy(gcs)
    assert await use() == {"quiet": (None, NOT_RECORDED), "model": FORGOTTEN}


@pytest.mark.parametrize("cause", ["WORKER_DIED", "OWNER_DIED", "TASK_EXECUTION_EXCEPTION"])
async def test_method_that_outlives_its_caller_may_run_until_a_restart(gcs, use, ended, cause):
    actor, expected = detached(gcs, ended), "" if "EXCEPTION" in cause else MAY_STILL_RUN
    work.give_up(call := add_call(gcs, actor, time.time() - 90, "RUNNING"), time.time(), cause)
    assert (await use())["model"][1] == expected
    gcs.tasks.remove(call)
    assert (await use())["model"][1] == expected
    actor.start_time = round(time.time() * 1000)
    assert (await use())["model"][1] == ""


async def test_running_method_whose_record_is_dropped_may_still_run(gcs, use, ended):
    call = add_call(gcs, detached(gcs, ended), began_s := time.time() - 90, "RUNNING")
    assert await use() == {"model": (about(time.time()), "")}
    gcs.tasks.remove(call)
    finish_tasks(gcs, add_job(gcs), 500, keep=150)
    assert await use() == {"model": (about(began_s), MAY_STILL_RUN)}


async def test_actor_of_another_job_that_was_in_a_group_counts_as_its_use(gcs, use, ended):
    add_actor(gcs, add_job(gcs), WORKER, group=pool(gcs, ended))
    add_actor(gcs, ended, WORKER, group=pool(gcs, ended, "own"))
    await asyncio.sleep(61)
    for each in gcs.actors:
        work.kill_actor(gcs, each)
    assert await use() == {"pool": (about(time.time() - 4), ""), "own": FORGOTTEN}


async def test_background_stays_within_the_allowance_and_leaves_some_to_callers(gcs, mirror, ended):
    for number in range(100):
        detached(gcs, ended, str(number))
    gcs.list_delay_s = 0.2
    await asyncio.sleep(600)
    requests = [x for x in gcs.list_requests if isinstance(x, gcs_pb2.GetTaskEventsRequest)]
    assert 100 < sum(each.limit <= last_calls.FEW_TASKS for each in requests) < 0.06 * 600 / 0.2
    assert (await mirror.holders(name="gone")).warnings == ()


async def test_memory_is_bounded_and_freed_when_an_actor_dies(gcs, use, ended, monkeypatch):
    monkeypatch.setattr(last_calls, "MAX_REMEMBERED", 1)
    monkeypatch.setattr(last_calls, "FORGET_AFTER_S", 20)
    first, _ = detached(gcs, ended, "a"), detached(gcs, ended, "b")
    assert await use() == {"a": FORGOTTEN, "b": (None, last_calls.NOT_LOOKED_UP)}
    work.kill_actor(gcs, first)
    await asyncio.sleep(61)
    assert await use() == {"b": FORGOTTEN}
