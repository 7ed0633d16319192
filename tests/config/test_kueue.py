"""Kueue's conditions for a cluster that autoscales."""

import copy
import json

import pytest
import yaml

from heliostat.config.loading import parse_config
from heliostat_instances.providers.kuberay.config import RayClusterConfig
from tests.config.manifests import MANIFEST

QUEUE, ELASTIC = "kueue.x-k8s.io/queue-name", "kueue.x-k8s.io/elastic-job"
KINDS = ["RayCluster", "RayJob", "RayService"]


def queued(kind="RayCluster", names=("small", "gpu"), **metadata):
    """A manifest that Kueue admits, and the cluster's spec within it."""
    spec = yaml.safe_load(MANIFEST)["spec"]
    group = spec["workerGroupSpecs"][0] | {"replicas": 1}
    spec["workerGroupSpecs"] = [copy.deepcopy(group) | {"groupName": name} for name in names]
    outer = {
        "RayCluster": spec,
        "RayJob": {"rayClusterSpec": spec, "shutdownAfterJobFinishes": True},
        "RayService": {"rayClusterConfig": spec},
        "RayCronJob": {"jobTemplate": {"rayClusterSpec": spec}},
    }[kind]
    usual = {"name": "demo", "labels": {QUEUE: "team-a"}, "annotations": {ELASTIC: "true"}}
    top = {"apiVersion": "ray.io/v1", "kind": kind, "metadata": usual | metadata}
    return top | {"spec": outer}, spec


def findings(manifest):
    config = parse_config(json.dumps(manifest), "m")
    return [(x.code, x.field, x.message) for x in config.diagnostics if "KUEUE" in x.code]


def only(manifest, code, field, words):
    ((found, where, message),) = findings(manifest)
    assert (found, where.endswith(field), words in message) == (code, True, True), (where, message)
    assert parse_config(json.dumps(manifest), "m").sound == (code != "KUEUE_REJECTS")


@pytest.mark.parametrize("kind", KINDS)
def test_elastic_cluster_with_17_groups_is_admitted(kind):
    assert findings(queued(kind, [f"g{n}" for n in range(17)])[0]) == []


def test_cluster_in_no_queue_need_meet_no_condition():
    names = ["head", "a.b", *(f"g{n}" for n in range(17))]
    assert findings(queued(names=names, labels={}, annotations={})[0]) == []


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("change", "field", "words"),
    [
        ({"annotations": {}}, "enableInTreeAutoscaling", f'{ELASTIC}: "true"'),
        ({"annotations": {ELASTIC: "True"}}, ELASTIC, "not 'True'"),
        ({"annotations": {ELASTIC: True}}, ELASTIC, "in quotes"),
        ({"names": [f"g{n}" for n in range(18)]}, "workerGroupSpecs", "at most 17"),
        ({"names": ["a", "head"]}, "[1].groupName", "'head'"),
        ({"labels": {QUEUE: "Team_A"}}, QUEUE, "lower-case"),
        ({"labels": {QUEUE: "a", "kueue.x-k8s.io/max-exec-time-seconds": "1h"}}, "seconds", "1h"),
    ],
)
def test_what_the_webhook_refuses_is_an_error(kind, change, field, words):
    only(queued(kind, **change)[0], "KUEUE_REJECTS", field, words)


@pytest.mark.parametrize(
    ("kind", "key", "value", "words"),
    [
        ("RayJob", "shutdownAfterJobFinishes", None, "must be true"),
        ("RayJob", "clusterSelector", {"ray.io/cluster": "other"}, "cannot have both"),
        ("RayCluster", "managedBy", "kueue.x-k8s.io/multikueue", "MultiKueue"),
    ],
)
def test_conditions_of_one_kind(kind, key, value, words):
    manifest, _ = queued(kind)
    manifest["spec"][key] = value
    only(manifest, "KUEUE_REJECTS", f"spec.{key}", words)


@pytest.mark.parametrize("names", [["Head"], ["a.b"], ["gpu", "GPU"]])
def test_group_that_can_be_no_pod_set_gets_a_warning(names):
    found = findings(queued(names=names)[0])
    assert [(code, "Workload" in text) for code, _, text in found] == [("KUEUE", True)] * len(names)


def test_replicas_below_the_minimum_get_a_warning():
    manifest, spec = queued()
    del spec["workerGroupSpecs"][1]["replicas"]
    only(manifest, "KUEUE", "[1].replicas", "set replicas to 1")


def test_cluster_that_does_not_autoscale_yet_is_told_what_it_will_need():
    manifest, spec = queued(annotations={})
    spec["enableInTreeAutoscaling"] = False
    only(manifest, "KUEUE", QUEUE, "only when a cluster is made")


@pytest.mark.parametrize("in_template", [True, False], ids=["template", "group-labels"])
def test_queue_on_workers_alone_needs_no_annotation(in_template):
    manifest, spec = queued(names=["head", "gpu"], labels={}, annotations={})
    group = spec["workerGroupSpecs"][0]
    (group["template"].setdefault("metadata", {}) if in_template else group)["labels"] = {
        QUEUE: "a"
    }
    only(manifest, "KUEUE_PODS", QUEUE, "in no queue: the head, gpu")


@pytest.mark.parametrize(
    ("metadata", "template", "words"),
    [
        ({}, {"labels": {QUEUE: "other"}}, "the whole cluster is in 'team-a'"),
        ({}, {"annotations": {ELASTIC: "true"}}, "refuses a pod"),
        ({"labels": {}}, {"labels": {QUEUE: "a", "kueue.x-k8s.io/pod-group-name": "g"}}, "fixed"),
        ({"labels": {}, "annotations": {QUEUE: "a"}}, {}, "from a label"),
        ({"labels": {QUEUE: "a", ELASTIC: "true"}, "annotations": {}}, {}, "from an annotation"),
        ({"kind": "RayCronJob"}, {}, "this queue is lost"),
    ],
)
def test_setting_in_the_wrong_place_gets_a_warning(metadata, template, words):
    manifest, spec = queued(**metadata)
    spec["workerGroupSpecs"][0]["template"]["metadata"] = template
    assert [words in text for code, _, text in findings(manifest) if code == "KUEUE"] == [True]


def live(manifest):
    delivered, source = [], RayClusterConfig("team", "demo")
    source._deliver = delivered.append
    impairment = source.see(manifest)
    return impairment, delivered[-1]


def test_admitted_cluster_has_no_finding_until_a_group_lacks_the_gate():
    manifest, spec = queued(uid="u", generation=1)
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        group["template"]["spec"]["schedulingGates"] = [{"name": ELASTIC}]
    spec["workerGroupSpecs"][0]["replicas"] = 0
    assert live(manifest)[1].warnings == ()
    del spec["workerGroupSpecs"][1]["template"]["spec"]["schedulingGates"]
    only(manifest, "KUEUE", "[1].template.spec.schedulingGates", "needs the gate")


def test_running_cluster_is_scaled_as_before_whatever_kueue_would_say():
    names = ["head", *(f"g{n}" for n in range(17))]
    impairment, config = live(queued(names=names, annotations={}, uid="u", generation=1)[0])
    _, unqueued = live(queued(names=names, labels={}, uid="u", generation=1)[0])
    assert (impairment, config.sound, config.spec) == ("", True, unqueued.spec)
    assert len(config.warnings) == 3
