"""How an actor, a placement group, a task or a driver is put into words."""

import pytest

from heliostat.model.holders import Holder, HolderKind, Job
from heliostat.model.resources import to_fixed
from heliostat.planner.explain.holders import describe_held, describe_holder, elapsed

NOW_S = 1_000_000.0
ENDED = Job("02000000", "train-7", NOW_S - 20_000, NOW_S - 3 * 3600)
RUNNING = Job("03000000", "etl", NOW_S - 60)
NODE = to_fixed({"CPU": 8, "GPU": 1, "memory": 2**35, "disk": 2}, "")


def holder(kind="ACTOR", resources=None, **fields):
    return Holder(HolderKind[kind], "ab", resources=to_fixed(resources or {}, ""), **fields)


def test_forgotten_actor_is_named_with_its_job_its_share_and_its_cost():
    actor = holder(resources={"GPU": 0.1}, job=ENDED, name="embedder", detached=True)
    assert describe_holder(actor, NOW_S, NODE, 36) == (
        "detached actor embedder, from job train-7, which ended 3 h ago; 10% of the GPU; "
        "36.00 so far"
    )
    assert "an estimated 36.00" in describe_holder(actor, NOW_S, NODE, 36, estimated=True)


@pytest.mark.parametrize(
    ("each", "words"),
    [
        (holder(job=RUNNING, class_name="Cache"), "1 actor of class Cache, from job etl; no res"),
        (holder("TASK", job=RUNNING, class_name="f", count=3), "3 tasks of function f, from job"),
        (holder("DRIVER", job=RUNNING), "the driver of job etl"),
        (holder("PLACEMENT_GROUP", id="ab" * 18), "placement group abababababab, from a job that"),
        (holder(app="a", name="M", class_name="ServeReplica:a:M"), "1 replica of deployment M, in"),
        (holder(app="a", name="M", class_name="Cache"), "actor M, in Serve app a;"),
        (holder(job=RUNNING, class_name="JobSupervisor"), "the entry point of job etl;"),
        (holder(job=ENDED, internal=True, class_name="Proxy"), "Ray's own actor Proxy; no res"),
        (holder(job=RUNNING, name="x" * 5000), f"actor {'x' * 77}..., from job etl"),
    ],
)
def test_each_kind_is_named_as_its_user_knows_it(each, words):
    assert describe_holder(each, NOW_S, NODE).startswith(words)


@pytest.mark.parametrize(
    ("held", "total", "words"),
    [
        ({"CPU": 2, "GPU": 1}, NODE, "the GPU and 2 of 8 CPUs"),
        ({"CPU": 10, "GPU": 0.5}, None, "0.5 GPU and 10 CPUs"),
        ({"memory": 2**31, "disk": 1}, NODE, '1 of 2 "disk" and 2 GiB of memory'),
        ({"node:10.0.0.1": 0.001, "accelerator_type:L4": 0.001}, NODE, ""),
        (dict.fromkeys("abcdef", 1), None, '1 "a", 1 "b", 1 "c" and 3 other resources'),
    ],
)
def test_resources_are_given_as_a_part_of_the_node(held, total, words):
    assert describe_held(to_fixed(held, ""), total) == words


def test_time_is_given_in_the_unit_that_suits_it():
    seconds = [-2, 40.4, 600, 36_000, 216_000]
    assert list(map(elapsed, seconds)) == ["0 s", "40 s", "10 min", "10 h", "2.5 days"]
