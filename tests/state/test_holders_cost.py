"""Reading the holders is bounded in cost, survives the GCS's faults, and keeps no secret."""

import asyncio
import gc
import itertools
import time

import pytest
import structlog
from google.protobuf.message import Message

from heliostat import errors, pacing
from heliostat.api.ray.v1 import gcs_pb2
from heliostat.api.state.v1 import holders_pb2, state_pb2
from heliostat.model.holders import HolderKind
from heliostat_state.gcs import listing, tables
from heliostat_state.gcs.holders import actors, groups, jobs, reader
from tests.state import work
from tests.state.caller import state_service
from tests.state.stand_in import WORKER
from tests.state.work import add_actor, add_group, add_job, add_supervisor, add_task

CPU = {"CPU": 0.01}


def asked(gcs, kind):
    return [each for each in gcs.list_requests if isinstance(each, kind)]


def readings(gcs):
    return len(asked(gcs, gcs_pb2.GetAllActorInfoRequest)) // 4


async def actors_in(caller):
    """How many actors a new reading has, and its warnings."""
    await asyncio.sleep(2)
    found = await caller.holders()
    return sum(x.count for x in found.holders if x.kind is HolderKind.ACTOR), found.warnings


async def nodes_with_actors(caller):
    request = state_pb2.ListNodesWithActorsRequest()
    return list((await caller.call(caller.ours.ListNodesWithActors, request)).node_ids)


@pytest.fixture
def short_replies(monkeypatch):
    """A list is split from about 10 actors on, and cut off at about 40."""
    monkeypatch.setattr(listing, "FIRST_LIMIT", 5)
    monkeypatch.setattr(listing, "PIECE_BYTES", 500)
    monkeypatch.setattr(listing, "MAX_REPLY_BYTES", 8800)
    monkeypatch.setattr(tables, "SPLIT_FROM_BYTES", 2200)


async def test_gcs_is_read_twice_a_minute_and_for_callers_once_a_second(gcs, mirror):
    await asyncio.sleep(65)
    assert readings(gcs) == len(asked(gcs, gcs_pb2.GetTaskEventsRequest)) == 2
    gcs.list_requests.clear()
    until_s = time.monotonic() + 10
    while time.monotonic() < until_s:
        await asyncio.gather(*(mirror.holders() for _ in range(5)))
        await asyncio.sleep(0.05)
    assert 8 <= readings(gcs) <= 10


async def test_usage_of_a_quiet_cluster_is_read_rarely_and_at_once_after_a_change(gcs, mirror):
    job = add_job(gcs)
    for _ in range(120):
        await mirror.usage()
        await asyncio.sleep(1)
    assert readings(gcs) < 16
    add_actor(gcs, job, WORKER, CPU)
    await gcs.polled()
    assert len((await mirror.usage()).usage) == 1


async def test_slow_gcs_is_read_rarely_and_callers_do_not_wait_for_it(gcs, mirror):
    gcs.list_delay_s = 0.5
    await mirror.holders()
    began_s = time.monotonic()
    for _ in range(600):
        await mirror.holders()
        await asyncio.sleep(1)
    assert time.monotonic() - began_s < 602
    assert readings(gcs) > 5
    assert len(gcs.list_requests) * gcs.list_delay_s < 0.06 * 600


async def test_hanging_lists_hold_up_no_poll(gcs, mirror):
    gcs.list_delay_s = 3600
    for _ in range(10):
        with pytest.raises(errors.UnavailableError, match="Ray's jobs and actors"):
            await mirror.holders()
        assert (await mirror.snapshot()).age.ToSeconds() == 0
        await asyncio.sleep(5)


async def test_last_reading_is_served_with_a_warning_and_then_no_more(gcs, mirror):
    add_actor(gcs, add_job(gcs), WORKER, CPU)
    assert await actors_in(mirror) == (1, ())
    gcs.failing = {"actors"}
    count, (warning,) = await actors_in(mirror)
    assert count == 1
    assert warning.startswith("jobs and actors are as they were at ")
    await asyncio.sleep(reader.MAX_AGE_S)
    with pytest.raises(errors.UnavailableError, match="no actors today"):
        await mirror.usage()
    gcs.failing = set()
    assert await actors_in(mirror) == (1, ())


@pytest.mark.parametrize("failing", ["tasks", "groups"])
async def test_failure_of_one_list_leaves_the_rest(gcs, mirror, failing):
    job = add_job(gcs, "train")
    add_actor(gcs, job, WORKER, {"CPU": 0.5})
    add_group(gcs, job, [(WORKER, {"CPU": 1})])
    gcs.failing = {failing}
    await gcs.polled()
    answer = await mirror.usage()
    assert [dict(each.reserved) for each in answer.usage] == [{"CPU": 1.5}]
    assert [f"no {failing} today" in each for each in answer.warnings] == [True]


async def test_fault_of_our_own_ends_neither_the_service_nor_the_reading(gcs, mirror, monkeypatch):
    add_actor(gcs, add_job(gcs), WORKER, CPU)
    with monkeypatch.context() as patch:
        patch.setattr(actors, "_traits", lambda *_: int(work.SECRET))
        with pytest.raises(errors.UnavailableError, match=r"unexpected ValueError$"):
            await mirror.holders()
    assert await actors_in(mirror) == (1, ())


async def test_replaced_cluster_is_read_anew(gcs, mirror):
    gcs.list_delay_s = 0.3
    add_actor(gcs, add_job(gcs, "before"), WORKER, CPU)
    assert [each.job for each in (await mirror.usage()).owners] == ["before"]
    gcs.restart(keeping_storage=False)
    gcs.jobs, gcs.actors = [], []
    add_actor(gcs, add_job(gcs, "after"), WORKER, CPU)
    await gcs.polled()
    assert [each.job for each in (await mirror.usage()).owners] == ["after"]


async def test_each_group_is_read_once(gcs, mirror, monkeypatch):
    monkeypatch.setattr(groups, "MAX_LOOKUPS", 2)
    job = add_job(gcs)
    for _ in range(3):
        add_group(gcs, job, [(WORKER, CPU)])
    _, (warning,) = await actors_in(mirror)
    assert warning.startswith("1 of the placement groups have not been read")
    assert [await actors_in(mirror) for _ in range(2)] == [(0, ())] * 2
    assert len(asked(gcs, gcs_pb2.GetPlacementGroupRequest)) == 3


async def test_many_actors_are_read_job_by_job(gcs, mirror, short_replies):
    for job in (add_job(gcs), add_job(gcs), add_job(gcs, ended_s=1000)):
        for _ in range(30):
            add_actor(gcs, job, WORKER, CPU, detached=True)
    empty = add_job(gcs, ended_s=1000)
    assert [await actors_in(mirror) for _ in range(2)] == [(90, ())] * 2
    gcs.list_requests.clear()
    assert await actors_in(mirror) == (90, ())
    requests = asked(gcs, gcs_pb2.GetAllActorInfoRequest)
    assert {x.filters.job_id for x in requests if x.filters.state == 2} == {
        each.job_id for each in gcs.jobs if each is not empty
    }
    assert all(0 < each.limit < 50 for each in requests)


async def test_job_too_large_for_a_reply_is_cut_off_but_not_before_a_drain(
    gcs, mirror, short_replies
):
    job = add_job(gcs, on=WORKER)
    for number in range(100):
        add_actor(gcs, job, number.to_bytes(28) if number == 99 else WORKER, CPU)
    count, (warning,) = await actors_in(mirror)
    assert 30 < count < 50
    assert warning.endswith(f"has too many actors to list, so only {count} of them are counted")
    assert await nodes_with_actors(mirror) == [(99).to_bytes(28).hex(), WORKER.hex()]


async def test_drivers_are_found_among_more_past_jobs_than_a_reply_holds(
    gcs, mirror, short_replies
):
    for _ in range(500):
        add_job(gcs, ended_s=1000)
    job = add_job(gcs, on=WORKER)
    for _ in range(20):
        add_actor(gcs, job, b"x" * 28, CPU)
    assert await nodes_with_actors(mirror) == [WORKER.hex(), (b"x" * 28).hex()]
    assert all(0 < each.limit < 200 for each in asked(gcs, gcs_pb2.GetAllJobInfoRequest))
    with pytest.raises(errors.UnavailableError, match="too many past jobs"):
        await mirror.call(mirror.ours.GetActivity, state_pb2.GetActivityRequest())


@pytest.mark.parametrize("actors_of_each_job", [0, 1], ids=["workers", "actors"])
async def test_no_nodes_are_listed_if_another_list_is_too_long_beside_the_jobs(
    gcs, mirror, short_replies, actors_of_each_job
):
    for _ in range(500):
        job = add_job(gcs, ended_s=1000 if actors_of_each_job else None)
        for _ in range(actors_of_each_job):
            add_actor(gcs, job, WORKER, detached=True)
    with pytest.raises(errors.UnavailableError, match="too many past jobs"):
        await nodes_with_actors(mirror)


async def test_owners_in_running_jobs_are_known_while_ended_jobs_are_searched(
    gcs, mirror, short_replies, monkeypatch
):
    monkeypatch.setattr(tables, "MANY_JOBS", 4)
    for job in (add_job(gcs, on=WORKER), add_job(gcs, on=WORKER)):
        for _ in range(30):
            actor = add_actor(gcs, job, WORKER, CPU)
    actor.owner_address.node_id = b"o" * 28
    for _ in range(10):
        add_job(gcs, ended_s=1000)
    request = state_pb2.ListNodesWithActorsRequest(accept_incomplete=True)
    answer = await mirror.call(mirror.ours.ListNodesWithActors, request)
    assert "ended jobs have not been searched" in answer.incomplete_reason
    assert set(answer.owner_node_ids) == {WORKER.hex(), (b"o" * 28).hex()}


async def test_ended_jobs_are_searched_a_few_at_a_time(gcs, mirror, short_replies, monkeypatch):
    monkeypatch.setattr(tables, "MANY_JOBS", 4)
    for job in (add_job(gcs, on=WORKER), add_job(gcs, on=WORKER)):
        for _ in range(30):
            add_actor(gcs, job, WORKER, CPU)
    ended = [add_job(gcs, ended_s=1000) for _ in range(10)]
    add_actor(gcs, ended[-1], b"x" * 28, detached=True)
    with pytest.raises(errors.UnavailableError, match="6 ended jobs have not been searched"):
        await nodes_with_actors(mirror)
    assert "have not been searched" in (await actors_in(mirror))[1][0]
    assert [await actors_in(mirror) for _ in range(5)][-1] == (60, ())
    assert await nodes_with_actors(mirror) == [WORKER.hex(), (b"x" * 28).hex()]


async def test_actor_that_one_read_misses_is_found_by_the_next(gcs, mirror, short_replies):
    running, ended = add_job(gcs), add_job(gcs, ended_s=1000)
    for _ in range(30):
        add_actor(gcs, running, WORKER, CPU)
    restarting = add_actor(gcs, ended, WORKER, detached=True)
    for state, count in (("ALIVE", 31), ("DEAD", 30), ("ALIVE", 31)):
        restarting.state = state
        assert await actors_in(mirror) == (count, ())


async def test_long_list_of_jobs_is_read_again_only_for_a_new_job(gcs, mirror, monkeypatch):
    monkeypatch.setattr(jobs, "SHORT_LIST_BYTES", 0)
    monkeypatch.setattr(jobs, "PAUSE_PER_COST", 10**6)
    add_job(gcs)
    for _ in range(3):
        await actors_in(mirror)
    assert len(asked(gcs, gcs_pb2.GetAllJobInfoRequest)) == 1
    add_actor(gcs, add_job(gcs, "new"), WORKER, CPU)
    await asyncio.sleep(2)
    assert [each.job for each in (await mirror.usage()).owners] == ["new"]


async def test_jobs_are_read_by_id_when_they_are_too_many_to_list(gcs, mirror, short_replies):
    for _ in range(200):
        add_job(gcs, ended_s=1000)
    job = add_job(gcs, "last")
    add_actor(gcs, job, WORKER, CPU, detached=True)
    assert [each.job for each in (await mirror.usage()).owners] == ["last"]
    work.end_job(job)
    await asyncio.sleep(2)
    found = await mirror.holders(left_over=True)
    assert [each.job.name for each in found.holders] == ["last"]
    assert all(0 < each.limit < 100 for each in asked(gcs, gcs_pb2.GetAllJobInfoRequest))


async def test_jobs_that_wait_for_their_turn_are_told(gcs, mirror, short_replies, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_LOOKUPS", 1)
    for job in [add_job(gcs, ended_s=1000) for _ in range(200)][-3:]:
        add_actor(gcs, job, WORKER, CPU, detached=True)
    assert "2 of the jobs that hold something" in (await actors_in(mirror))[1][0]
    assert [await actors_in(mirror) for _ in range(2)][-1] == (3, ())


async def test_callers_share_one_allowance_for_lookups(gcs, mirror):
    await mirror.holders()
    gcs.list_delay_s, warnings = 1, set()
    until_s = time.monotonic() + 200
    while time.monotonic() < until_s:
        for found in await asyncio.gather(*(mirror.holders(name="gone") for _ in range(5))):
            warnings.update(found.warnings)
        await asyncio.sleep(1)
    by_name = [x for x in asked(gcs, gcs_pb2.GetAllJobInfoRequest) if x.job_or_submission_id]
    assert 10 < len(by_name) < 25
    assert any("asked too much" in each for each in warnings)


async def test_malformed_ids_are_never_sent(gcs, mirror, short_replies):
    job = add_job(gcs, "odd", ended_s=1000)
    job.job_id = b"toolong"
    add_actor(gcs, job, None, detached=True)
    add_actor(gcs, add_job(gcs, "odd", ended_s=1000), WORKER, detached=True).actor_id = b"short"
    for _ in range(30):
        add_actor(gcs, job, WORKER, CPU)
    await mirror.holders(name="odd")
    filters = [each.filters for each in asked(gcs, gcs_pb2.GetTaskEventsRequest)]
    assert {len(x.actor_id) for each in filters for x in each.actor_filters} == {16}
    assert {len(x.job_id) for each in filters for x in each.job_filters} <= {4}
    requests = asked(gcs, gcs_pb2.GetAllActorInfoRequest)
    assert {len(each.filters.job_id) for each in requests} == {0, 4}


@pytest.mark.parametrize("data", [b"\x12\x7f", b"\x12\x80", b"\x12\x03\x62\x01\xff"])
async def test_malformed_reply_is_an_error(data):
    class Client:
        channel = type("Channel", (), {"unary_unary": lambda *_: None})()
        check = staticmethod(lambda status: None)

        async def send(self, method, request):
            return data

    async def read():
        request = gcs_pb2.GetAllActorInfoRequest()
        reply = await listing.read_list(Client(), listing.ACTORS, request, pacing.Pacer())
        return [each async for each in reply]

    with pytest.raises(errors.UnavailableError, match="reply to GetAllActorInfo is malformed"):
        await read()


async def test_long_unhurried_work_leaves_most_of_the_time_to_others(monkeypatch):
    worked_s, clock = 0.0, time.monotonic
    monkeypatch.setattr(pacing, "time", type("Time", (), {"monotonic": lambda: clock() + worked_s}))
    turns_s = []

    async def take_turns():
        while True:
            turns_s.append(worked_s)
            await asyncio.sleep(0 if worked_s <= pacing.LONG_WORK_S else 0.005)

    other, began_s, pacer = asyncio.create_task(take_turns()), clock(), pacing.Pacer(unhurried=True)
    async for _ in pacer.each(range(5000)):
        worked_s += 0.0002
    other.cancel()
    assert max(b - a for a, b in itertools.pairwise(turns_s)) < 3 * pacing.SLICE_S
    assert pacer.work_s == pytest.approx(1, rel=0.05)
    assert clock() - began_s > 8


def reachable_from(root):
    """The values that hang on an object, short of code and of the event loop's other tasks."""
    seen, todo = {}, [root]
    while todo:
        each = todo.pop()
        if id(each) not in seen and not callable(each) and not isinstance(each, _FOREIGN):
            seen[id(each)] = each
            todo += gc.get_referents(each)
    return seen.values()


_FOREIGN = asyncio.AbstractEventLoop, type(gc), listing.GcsClient


async def test_planted_secret_is_not_served_logged_or_kept_even_in_shadow_mode(gcs):
    job = add_job(gcs, "train", team="vision")
    add_supervisor(gcs, "script", WORKER, CPU, team="ads")
    add_actor(gcs, add_job(gcs, ended_s=1000), WORKER, CPU, detached=True)
    add_group(gcs, job, [(WORKER, CPU)])
    for on in (WORKER, None):
        add_actor(gcs, job, on, CPU)
        add_task(gcs, job, on, CPU)
    assert all(work.SECRET.encode() in each.SerializeToString() for each in gcs.actors + gcs.jobs)
    with structlog.testing.capture_logs() as logs:
        async with state_service(gcs.address, read_only=True) as caller:
            await caller.fresh()
            replies = [await caller.usage(team_key="team")] + [
                await caller.call(
                    caller.ours.ListHolders, holders_pb2.ListHoldersRequest(name=name)
                )
                for name in ("", "train", "script")
            ]
            kept = list(reachable_from(caller.service))
    assert not any(each.warnings for each in replies)
    texts = [
        each.SerializeToString() if isinstance(each, Message) else repr(each).encode()
        for each in (*replies, repr(logs), *kept)
        if isinstance(each, str | bytes | Message)
    ]
    assert b"'vision'" in texts, "the search did not reach what the service keeps"
    assert not any(work.SECRET.encode() in each for each in texts)
    assert gcs.writes == []
