"""What `ListHolders` and `GetUsageByOwner` make of Ray's records."""

import asyncio
import os
import pickle
import time

import pytest

from heliostat import errors
from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1 import gcs_pb2
from heliostat.api.ray.v1.gcs_pb2 import TaskStateUpdate
from heliostat.model.holders import Holder, HolderKind, Job
from heliostat.model.resources import MAX_AMOUNT, UNIT, to_floats
from heliostat_state.gcs.holders import answers, last_calls, lookups
from heliostat_state.gcs.placeholders.visibility import ID_PREFIX
from tests.state import work
from tests.state.stand_in import HEAD, WORKER, node
from tests.state.work import (
    add_actor,
    add_call,
    add_group,
    add_job,
    add_replica,
    add_supervisor,
    add_task,
)

OTHER = b"o" * 28
ACTOR, GROUP, TASK, DRIVER = HolderKind
CPU = {"CPU": 1}


@pytest.fixture
def ask(gcs, mirror):
    """Lists the holders, other than drivers, once the service can have seen the last change."""
    gcs.state.node_states.append(node(OTHER, CPU=8, GPU=1))

    async def holders(**filters):
        await asyncio.sleep(2)
        return [x for x in (await mirror.holders(**filters)).holders if x.kind is not DRIVER]

    return holders


async def usage_of(caller, **fields):
    await asyncio.sleep(2)
    answer = await caller.usage(**fields)
    owners = [(each.job, each.team, each.app) for each in answer.owners]
    return {
        (bytes.fromhex(x.node_id), *owners[x.owner]): (dict(x.reserved), dict(x.tasks))
        for x in answer.usage
    }


async def test_detached_actor_of_an_ended_job_is_left_over(gcs, ask):
    job = add_job(gcs, "train-7", started_s=1000, ended_s=2000)
    actor = add_actor(gcs, job, OTHER, {"GPU": 0.1}, name="embedder", detached=True, since_s=1500)
    add_call(gcs, actor, 1800)
    assert await ask(left_over=True) == [
        Holder(
            ACTOR,
            OTHER.hex(),
            Job("01000000", "train-7", 1000, 2000),
            name="embedder",
            class_name="Worker",
            ray_namespace="app",
            id=actor.actor_id.hex(),
            resources={"GPU": UNIT // 10},
            detached=True,
            left_over=True,
            since_s=1500,
            last_call_s=1800,
        )
    ]


async def test_equal_actors_on_a_node_share_a_holder(gcs, ask):
    job = add_job(gcs)
    for on, since_s in ((OTHER, 300), (OTHER, 100), (OTHER, 200), (WORKER, 50)):
        add_actor(gcs, job, on, CPU, since_s=since_s)
    (found,) = await ask(node_ids=[OTHER.hex().upper()])
    assert (found.count, to_floats(found.resources), found.since_s) == (3, {"CPU": 3}, 100)
    assert found.job.name == found.job.id == "01000000"


async def test_drivers_hold_their_nodes_until_they_end(gcs, mirror):
    add_job(gcs, "runs", on=WORKER)
    add_job(gcs, "ended", on=WORKER, ended_s=1000)
    add_job(gcs, namespace="_ray_internal_dashboard")
    found = [(x.kind, x.node_id, x.job.name, x.internal) for x in (await mirror.holders()).holders]
    assert found == [(DRIVER, HEAD.hex(), "03000000", True), (DRIVER, WORKER.hex(), "runs", False)]


async def test_work_in_a_group_is_counted_once_with_the_group(gcs, mirror, ask):
    job = add_job(gcs, "tune", team="vision")
    group = add_group(gcs, job, [(OTHER, {"CPU": 2, "GPU": 1}), (OTHER, CPU), (WORKER, CPU)])
    add_actor(gcs, job, OTHER, {"GPU": 1}, group=group)
    add_task(gcs, job, OTHER, CPU, group=group)
    add_task(gcs, job, OTHER, {"CPU": 0.5, "node:10.0.0.1": 0.001})
    group_id = group.placement_group_id.hex()
    found = await ask(node_ids=[OTHER.hex()])
    assert [(x.kind, x.id, x.placement_group_id, to_floats(x.resources)) for x in found] == [
        (ACTOR, "", group_id, {"GPU": 1}),
        (TASK, "", "", {"CPU": 0.5}),
        (TASK, "", group_id, CPU),
        (GROUP, group_id, "", {"CPU": 3, "GPU": 1}),
    ]
    assert await usage_of(mirror, team_key="team") == {
        (OTHER, "tune", "vision", ""): ({"CPU": 3, "GPU": 1}, {"CPU": 0.5}),
        (WORKER, "tune", "vision", ""): (CPU, {}),
    }


async def test_what_a_replica_creates_belongs_to_its_application(gcs, mirror, ask):
    job = add_job(gcs, "deploy", ended_s=1000)
    own = {"detached": True, "namespace": "serve"}
    controller = add_actor(gcs, job, HEAD, name="SERVE_CONTROLLER_ACTOR", **own)
    add_actor(gcs, job, OTHER, name="SERVE_PROXY_ACTOR-1", owner=controller, **own)
    replicas = [add_replica(gcs, job, OTHER, CPU, app="shop", owner=controller) for _ in range(2)]
    child = add_actor(gcs, job, OTHER, CPU, owner=replicas[0])
    add_task(gcs, job, OTHER, CPU, parent=add_task(gcs, job, OTHER, CPU, parent=child))
    add_group(gcs, job, [(OTHER, CPU)], creator=replicas[1])
    made = {"detached": True, "creator": controller}
    add_group(gcs, job, [(WORKER, CPU)], name="SERVE_REPLICA::chat#Llm#1", **made)
    gang = add_group(gcs, job, [(WORKER, CPU)], name="SERVE_GANG::chat_Llm_0_1", **made)
    add_replica(gcs, job, WORKER, CPU, app="chat", group=gang)
    assert await usage_of(mirror) == {
        (OTHER, "deploy", "", "shop"): ({"CPU": 4}, {"CPU": 2}),
        (WORKER, "deploy", "", "chat"): ({"CPU": 2}, {}),
    }
    assert [(x.app, x.count) for x in await ask(name="Model")] == [("shop", 2), ("chat", 1)]
    assert [x.name for x in await ask() if x.internal] == [controller.name, "SERVE_PROXY_ACTOR-1"]
    assert await ask(left_over=True) == []


@pytest.fixture
def teams(gcs):
    """Two ended jobs. The first started Serve, so all replicas carry its id."""
    return [add_job(gcs, x, ended_s=1000, team=y) for x, y in (("a", "vision"), ("b", "speech"))]


async def owners_of_apps(mirror):
    usage = await usage_of(mirror, team_key="team")
    return sorted((app, job, team) for _, job, team, app in usage)


async def test_application_belongs_to_the_job_that_last_deployed_it(gcs, mirror, ask, teams):
    first, second = teams
    work.save_serve_checkpoint(gcs, {"chat": first, "asr": second})
    old = add_replica(gcs, first, OTHER, CPU, app="chat")
    asr = add_replica(gcs, first, OTHER, CPU, app="asr")
    add_task(gcs, first, OTHER, CPU, parent=add_actor(gcs, first, OTHER, CPU, owner=asr))
    add_group(gcs, first, [(OTHER, CPU)], name="SERVE_REPLICA::asr#Llm#1", detached=True)
    assert await owners_of_apps(mirror) == [("asr", "b", "speech"), ("chat", "a", "vision")]
    assert [each.app for each in await ask(name="a")] == ["chat"]
    assert await ask(left_over=True) == []
    work.save_serve_checkpoint(gcs, {"chat": second, "asr": second})
    work.kill_actor(gcs, old)
    add_replica(gcs, first, OTHER, CPU, app="chat")
    await asyncio.sleep(60)
    assert await owners_of_apps(mirror) == [("asr", "b", "speech"), ("chat", "b", "speech")]


async def test_checkpoint_is_read_again_only_for_a_new_replica(gcs, mirror, teams):
    key = work.save_serve_checkpoint(gcs, {"asr": teams[1]})
    add_replica(gcs, teams[0], OTHER, CPU, app="asr")
    gcs.state.node_states.append(node(OTHER, CPU=8))
    assert await owners_of_apps(mirror) == [("asr", "b", "speech")]
    del gcs.store[key]
    await asyncio.sleep(700)
    assert await owners_of_apps(mirror) == [("asr", "b", "speech")]


@pytest.mark.parametrize("case", ["no checkpoint", "config file", "two checkpoints", "cut off"])
async def test_application_that_either_job_may_have_deployed_has_no_job(gcs, mirror, teams, case):
    add_replica(gcs, teams[0], WORKER, CPU, app="asr")
    from_config = ["asr"] if case == "config file" else []
    key = work.save_serve_checkpoint(gcs, {"asr": teams[0]}, from_config=from_config)
    if case == "no checkpoint":
        del gcs.store[key]
    elif case == "two checkpoints":
        work.save_serve_checkpoint(gcs, {"asr": teams[1]}, namespace="other")
    elif case == "cut off":
        gcs.store[key] = gcs.store[key][:-9]
    assert await owners_of_apps(mirror) == [("asr", "", "")]
    warnings = (await mirror.usage()).warnings
    assert ["which job deployed" in each for each in warnings] == [True] * (case == "cut off")


async def test_application_of_the_only_job_stays_its_own_when_others_come(gcs, mirror):
    add_replica(gcs, add_job(gcs, "a", team="vision"), WORKER, CPU, app="chat")
    assert await owners_of_apps(mirror) == [("chat", "a", "vision")]
    add_job(gcs, "b", team="speech")
    add_replica(gcs, gcs.jobs[0], WORKER, CPU, app="asr")
    await asyncio.sleep(60)
    assert await owners_of_apps(mirror) == [("asr", "", ""), ("chat", "a", "vision")]


async def test_nothing_in_the_checkpoint_is_run(gcs, mirror, teams, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    info = {"init_args": MakesAFolder(), "deployer_job_id": teams[1].job_id.hex()}
    key = work.save_serve_checkpoint(gcs, {})
    gcs.store[key] = pickle.dumps({"asr": {"deployment_infos": {"Model": info}}})
    add_replica(gcs, teams[0], WORKER, CPU, app="asr")
    assert await owners_of_apps(mirror) == [("asr", "b", "speech")]
    assert not (tmp_path / "made").exists()


async def test_what_a_left_over_actor_creates_is_left_over(gcs, ask):
    job = add_job(gcs, ended_s=1000)
    root = add_actor(gcs, job, OTHER, detached=True, class_name="Root")
    child = add_actor(gcs, job, WORKER, CPU, owner=root, class_name="Child")
    add_task(gcs, job, OTHER, CPU, parent=child, function="poll")
    group = add_group(gcs, job, [(OTHER, CPU)], creator=child, name="pool")
    add_actor(gcs, job, OTHER, CPU, owner=child, group=group, class_name="Grandchild")
    add_actor(gcs, job, OTHER, CPU, class_name="DyingWithItsDriver")
    stats = add_actor(gcs, job, HEAD, detached=True, namespace="_dataset_stats_actor")
    add_actor(gcs, job, HEAD, owner=stats)
    add_actor(gcs, add_job(gcs), OTHER, detached=True, class_name="OfARunningJob")
    names = {each.class_name or each.name for each in await ask(left_over=True)}
    assert names == {"Root", "Child", "Grandchild", "poll", "pool"}


async def test_detached_group_is_not_left_over_while_another_job_uses_it(gcs, ask):
    group = add_group(gcs, add_job(gcs, ended_s=1000), [(OTHER, CPU)], name="pool", detached=True)
    user = add_actor(gcs, add_job(gcs), OTHER, CPU, group=group)
    assert await ask(left_over=True) == []
    work.kill_actor(gcs, user)
    assert [(x.name, x.ray_namespace) for x in await ask(left_over=True)] == [("pool", "app")]


async def test_entry_point_belongs_to_its_submitted_job(gcs, mirror, ask):
    supervisor = add_supervisor(gcs, "nightly", OTHER, {"GPU": 1}, team="ads")
    assert await usage_of(mirror, team_key="team") == {
        (OTHER, "nightly", "ads", ""): ({"GPU": 1}, {})
    }
    assert (await mirror.holders(name="nightly")).jobs == (Job("", "nightly"),)
    first_step = add_job(gcs, "nightly", ended_s=1000)
    add_actor(gcs, first_step, OTHER, name="cache", detached=True)
    assert await ask(left_over=True) == []
    work.kill_actor(gcs, supervisor)
    assert [each.name for each in await ask(left_over=True)] == ["cache"]


async def test_each_worker_counts_with_its_newest_task(gcs, ask):
    job = add_job(gcs)
    old, new = (add_task(gcs, job, OTHER, CPU, function=str(s), since_s=s) for s in (100, 200))
    old.state_updates.worker_id = new.state_updates.worker_id
    add_task(gcs, job, OTHER, CPU).state_updates.state_ts_ns[TaskStateUpdate.FINISHED] = 1
    # Its worker has reported, and its owner has not.
    add_task(gcs, job, None, CPU).state_updates.state_ts_ns[TaskStateUpdate.RUNNING] = 1
    add_task(gcs, add_job(gcs, ended_s=200), OTHER, CPU, since_s=100)
    assert [(x.class_name, x.count, x.since_s) for x in await ask()] == [("200", 1, 200)]


@pytest.mark.parametrize("child", ["running task", "waiting task", "call", "actor", "finished"])
async def test_task_with_unfinished_work_of_its_own_may_be_blocked(gcs, mirror, child):
    nested = add_job(gcs, "nested")
    parent, _ = (add_task(gcs, nested, WORKER, {"CPU": 3, "GPU": 1}) for _ in range(2))
    add_task(gcs, add_job(gcs, "busy"), WORKER, {"CPU": 3})
    if child == "actor":
        add_actor(gcs, nested, HEAD).owner_address.worker_id = parent.state_updates.worker_id
    elif child.endswith("task"):
        add_task(gcs, nested, HEAD if child == "running task" else None, {}, parent=parent)
    else:
        state = "RUNNING" if child == "call" else "FINISHED"
        call = add_call(gcs, add_actor(gcs, nested, HEAD), 1000, state)
        call.task_info.parent_task_id = parent.task_id
    answer = await mirror.usage()
    found = {answer.owners[x.owner].job: (x.tasks["CPU"], x.parent_task_cpus) for x in answer.usage}
    assert found == {"nested": (6, 0 if child == "finished" else 3), "busy": (3, 0)}
    assert [each.count for each in (await mirror.holders(name="nested")).holders].count(2) == 1


async def test_actor_holds_its_node_while_its_constructor_runs(gcs, ask):
    add_actor(gcs, add_job(gcs), OTHER, {"GPU": 1}).state = gcs_pb2.ActorTableData.PENDING_CREATION
    assert [each.node_id for each in await ask()] == [OTHER.hex()]


async def test_work_on_a_dead_node_holds_nothing(gcs, ask):
    add_task(gcs, add_job(gcs), OTHER, CPU)
    gcs.state.node_states[-1].status = ray_pb.DEAD
    assert await ask() == []


async def test_waiting_work_is_listed_for_a_name(gcs, mirror, ask):
    job, other = add_job(gcs, "train"), add_job(gcs, "other")
    for since_s in (200, 100):
        add_actor(gcs, job, None, {"GPU": 1}, since_s=since_s)
        add_task(gcs, job, None, {"GPU": 2}, since_s=since_s + 1)
    add_group(gcs, job, [(None, {"GPU": 4})] * 2, since_s=102)
    add_task(gcs, other, None, CPU)
    assert await ask() == []
    found = [(x.kind, x.node_id, x.count, x.resources, x.since_s) for x in await ask(name="train")]
    assert found == [
        (ACTOR, "", 2, {"GPU": 2 * UNIT}, 100),
        (GROUP, "", 1, {"GPU": 8 * UNIT}, 102),
        (TASK, "", 2, {"GPU": 4 * UNIT}, 101),
    ]
    assert await ask(name="01000000") == await ask(name="train")
    assert await usage_of(mirror) == {}


async def test_job_that_holds_nothing_is_found_by_name(gcs, mirror):
    add_job(gcs, "old", started_s=100, ended_s=200)
    assert (await mirror.holders(name="old")).jobs == (Job("01000000", "old", 100, 200),)
    assert (await mirror.holders(name="never")).jobs == ()


async def test_last_call_is_the_newest_of_any_outcome(gcs, ask):
    actor = add_actor(gcs, add_job(gcs, ended_s=1000), OTHER, detached=True)

    async def last_call_s():
        (found,) = await ask()
        assert not found.last_call_doubt
        return found.last_call_s

    assert await last_call_s() is None
    for time_s in range(2000, 2100):
        add_call(gcs, actor, time_s)
    assert await last_call_s() == 2099
    add_call(gcs, actor, 3000, "FAILED")
    assert await last_call_s() == 3000
    add_call(gcs, actor, 4000, "RUNNING")
    assert await last_call_s() == pytest.approx(time.time(), abs=1)


async def test_actors_take_turns_when_there_are_too_many_to_look_up(gcs, ask, monkeypatch):
    monkeypatch.setattr(lookups, "MAX_ACTORS", 2)
    job = add_job(gcs, ended_s=1000)
    for _ in range(3):
        add_call(gcs, add_actor(gcs, job, OTHER, detached=True), 2000)
    assert [bool(each.last_call_doubt) for each in await ask()] == [False, False, True]
    assert [each.last_call_s for each in await ask()] == [2000] * 3


async def test_task_events_that_are_off_are_told(gcs, mirror):
    add_job(gcs, started_s=1000)
    add_actor(gcs, add_job(gcs, ended_s=1000), WORKER, detached=True)
    gcs.tasks.clear()
    found = await mirror.holders(left_over=True)
    assert [each.last_call_doubt for each in found.holders] == [last_calls.NOT_RECORDED]
    assert "Ray records no tasks" in found.warnings[0]


async def test_placeholders_are_hidden(gcs, ask, monkeypatch):
    job = add_job(gcs)
    with monkeypatch.context() as patch:
        patch.setattr(os, "urandom", lambda size: ID_PREFIX.ljust(size, b"x"))
        add_group(gcs, job, [(OTHER, {"memory": 1})])
    assert await ask() == []


async def test_version_follows_the_content(gcs, mirror):
    job = add_job(gcs, team="ads", project="search")
    add_actor(gcs, job, WORKER, CPU)
    first = await mirror.usage(team_key="team")
    await asyncio.sleep(20)
    same = await mirror.usage(team_key="team", known_version=first.version)
    assert (same.version, len(same.owners), len(same.usage)) == (first.version, 0, 0)
    assert same.read_time.seconds > first.read_time.seconds
    other = await mirror.usage(team_key="project", known_version=first.version)
    assert [each.team for each in other.owners] == ["search"]
    add_actor(gcs, job, WORKER, CPU)
    await asyncio.sleep(2)
    more = await mirror.usage(team_key="team", known_version=first.version)
    assert [dict(each.reserved) for each in more.usage] == [{"CPU": 2}]


async def test_job_that_the_gcs_does_not_know_is_absent(gcs, mirror, ask):
    add_actor(gcs, add_job(gcs), WORKER, CPU, detached=True)
    gcs.jobs.clear()
    assert [(each.job, each.left_over) for each in await ask()] == [(None, False)]
    assert await usage_of(mirror) == {(WORKER, "", "", ""): (CPU, {})}


async def test_names_amounts_and_lists_are_bounded(gcs, mirror, ask, monkeypatch):
    job = add_job(gcs, "j" * 10_000)
    for _ in range(2):
        add_actor(gcs, job, None, {"memory": MAX_AMOUNT, "x": float("nan")}, class_name="é" * 999)
    (found,) = await ask(name="j" * 10_000)
    assert (len(found.job.name), len(found.class_name)) == (256, 256)
    assert to_floats(found.resources) == {"memory": MAX_AMOUNT}
    monkeypatch.setattr(answers, "MAX_HOLDERS", 1)
    assert (await mirror.holders(name="j" * 10_000)).omitted == 1


async def test_bad_requests_are_refused(mirror):
    with pytest.raises(errors.InvalidInputError, match=r"node_ids\[1\] must be a node's id in hex"):
        await mirror.holders(node_ids=[WORKER.hex(), ""])
    with pytest.raises(errors.LimitExceededError, match="10,001 entries in node_ids"):
        await mirror.holders(node_ids=[WORKER.hex()] * 10_001)
    with pytest.raises(errors.LimitExceededError, match="318 characters in team_key"):
        await mirror.usage(team_key="k" * 318)


async def test_without_a_gcs_both_calls_are_refused(fed):
    for call in (fed.holders, fed.usage):
        with pytest.raises(errors.RefusedError, match="only a GCS knows"):
            await call()
