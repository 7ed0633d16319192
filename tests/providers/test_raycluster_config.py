"""The config that is read from a live RayCluster, and kept through its faults."""

import asyncio
import itertools

import pytest

from heliostat.errors import InvalidInputError
from heliostat_instances.providers.kuberay.config import RayClusterConfig
from tests.kubernetes.manifests import group, ray_cluster

GENERATIONS = itertools.count(1)


def stored(*groups, policy="prices: {a: 2}"):
    manifest = ray_cluster("ray", *groups, annotations={"heliostat/policy": policy})
    manifest["metadata"] |= {"uid": "1", "generation": next(GENERATIONS)}
    return manifest


@pytest.fixture
async def started(tmp_path):
    tasks = []

    async def start():
        source, delivered = RayClusterConfig("default", "ray"), []
        source.keep_policy_in(tmp_path)
        tasks.append(asyncio.create_task(source.follow(delivered.append)))
        await asyncio.sleep(0)
        return source, delivered

    yield start
    for task in tasks:
        task.cancel()


async def test_faulty_policy_with_no_good_one_before_it_is_refused(started):
    source, delivered = await started()
    with pytest.raises(InvalidInputError, match="did you mean 'prices'"):
        source.see(stored(group("a"), policy="prizes: {}"))
    assert delivered == []


async def test_last_good_policy_outlives_a_restart_while_the_groups_are_followed(started):
    source, _ = await started()
    source.see(stored(group("a")))
    source, delivered = await started()
    source.see(stored(group("a", maxReplicas=3), policy="prizes: {}"))
    config, error = delivered
    node_type = config.spec.node_types["a"]
    assert (node_type.price_per_hour, node_type.max_workers, config.warnings) == (2, 3, ())
    assert "prizes" in str(error)


async def test_nothing_is_drained_while_the_operator_rejects_the_cluster(started):
    source, delivered = await started()
    assert "minReplicas" in source.see(stored(group("a"), group("b", minReplicas=99)))
    assert source.see(stored(group("a"), group("b"))) == ""
    frozen, mended = (each.spec for each in delivered)
    assert (frozen.set_aside, "a" in frozen.node_types) == (("b",), True)
    assert (frozen.policy.max_concurrent_drains, mended.policy.max_concurrent_drains) == (0, None)


async def test_operator_that_works_on_despite_a_fault_is_believed(started):
    source, _ = await started()
    faulty = stored(group("a", rayStartParams={"labels": "x=y"}))
    assert source.see(faulty)
    status = {"status": {"observedGeneration": faulty["metadata"]["generation"]}}
    assert source.see(stored(*faulty["spec"]["workerGroupSpecs"]) | status) == ""


def with_variable(**entry):
    manifest = stored(group("a"))
    env = [{"name": "HELIOSTAT_POLICY", **entry}]
    manifest["spec"]["autoscalerOptions"] = {"env": env}
    return manifest


def price(config):
    return config.spec.node_types["a"].price_per_hour


async def test_edit_of_the_variable_applies_without_a_new_pod(started, monkeypatch):
    monkeypatch.setenv("HELIOSTAT_POLICY", "prices: {a: 3}")
    source, delivered = await started()
    for value in ("prices: {a: 3}", "prices: {a: 4}", "prizes: {}"):
        source.see(with_variable(value=value))
    assert [price(each) for each in delivered[:3]] == [3, 4, 4]
    assert "heliostat/policy is not used" in delivered[0].warnings[0]


async def test_variable_from_a_config_map_is_read_from_the_pods_environment(started, monkeypatch):
    manifest = with_variable(valueFrom={"configMapKeyRef": {"name": "m", "key": "policy"}})
    older_pod, before = await started()
    older_pod.see(manifest)
    assert (price(before[0]), "this process does not have it" in before[0].warnings[0]) == (2, True)
    monkeypatch.setenv("HELIOSTAT_POLICY", "prices: {a: 3}")
    source, delivered = await started()
    source.see(manifest)
    assert price(delivered[0]) == 3


async def test_annotations_that_are_lost_are_named_as_they_are_added(started):
    source, delivered = await started()
    source.see(
        stored(group("a"))
        | {"metadata": (metadata := {"uid": "1", "generation": 1, "name": "ray"})}
    )
    metadata["annotations"] = {"heliostat.io/policy": "{}", "heliostat/policy": "{}"}
    metadata["labels"] = {"ray.io/originated-from-crd": "RayService"}
    source.see(stored(group("a")) | {"metadata": metadata})
    misspelt, of_a_service = delivered[1].warnings
    assert "did you mean 'heliostat/policy'" in misspelt
    assert "a later edit" in of_a_service
