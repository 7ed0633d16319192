"""Finding the cluster, and its policy, in a file."""

import json

import pytest
import yaml

from heliostat.config.loading import parse_config
from heliostat.config.parsing.document import Document
from heliostat.errors import InvalidInputError
from tests.config.manifests import MANIFEST, edited
from tests.support.programs import ROOT

CLUSTER = yaml.safe_load(MANIFEST)
SPEC = CLUSTER["spec"]
SERVICE = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "demo"}}
JOB = CLUSTER | {"kind": "RayJob", "spec": {"rayClusterSpec": SPEC, "suspend": True}}
VISITING_JOB = JOB | {"spec": {"clusterSelector": {"ray.io/cluster": "demo"}}}
LAUNCHER = (ROOT / "examples" / "cluster.yaml").read_text()


def dumped(*objects):
    return yaml.safe_dump_all(objects)


def listed(*objects):
    return {"apiVersion": "v1", "kind": "List", "items": list(objects)}


@pytest.mark.parametrize(
    "text",
    [
        dumped(JOB),
        dumped(CLUSTER | {"kind": "RayService", "spec": {"rayClusterConfig": SPEC}}),
        dumped(CLUSTER | {"kind": "RayCronJob", "spec": {"jobTemplate": JOB["spec"]}}),
        dumped(SERVICE, None, "text", VISITING_JOB, CLUSTER),
        dumped(listed(SERVICE, CLUSTER | {"status": {"state": "ready"}})),
        json.dumps(listed(CLUSTER), indent="\t"),
        json.dumps([SERVICE, CLUSTER]),
        f"kind: ConfigMap\ndata: {{a: =, a: 2024-13-45}}\n---\n{MANIFEST}",
        edited(("name: demo", "generateName: demo-")),
        edited(
            ("- groupName: small", "- &small\n    groupName: small"),
            ("- groupName: gpu", "- <<: *small\n    groupName: gpu\n    minReplicas:"),
            ("priority: 3", "priority: 3\n    labels: {}\n    rayStartParams: {}"),
        ),
    ],
    ids=lambda text: "",
)
def test_cluster_is_found_however_it_is_wrapped(text):
    config = parse_config(text, "m.yaml")
    assert (config.spec, config.warnings) == (parse_config(MANIFEST, "m.yaml").spec, ())


def test_fault_in_a_later_document_or_item_has_its_own_line():
    faulty = yaml.safe_load(edited(("minReplicas: 1", "minReplicas: 77")))
    text = dumped(SERVICE, listed(SERVICE, faulty))
    fault = parse_config(text, "m.yaml").diagnostics[0]
    assert text.splitlines()[fault.line - 1].strip() == "minReplicas: 77"
    assert fault.field == "items[1].spec.workerGroupSpecs[0].minReplicas"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (dumped(SERVICE), "holds no RayCluster, RayJob, RayService or RayCronJob of ray.io"),
        (dumped(listed()), "only: v1 List"),
        (edited(("ray.io/v1", "cluster.ray.io/v1")), "only: cluster.ray.io/v1 RayCluster"),
        (edited(("kind: RayCluster\n", "")), "only: ray.io/v1 with no kind"),
        (dumped(VISITING_JOB), "spec.clusterSelector: this job runs on an existing cluster"),
        (dumped(JOB | {"spec": {}}), "spec.rayClusterSpec: this key is required"),
        (dumped(CLUSTER, JOB), "2 clusters: team/RayCluster/demo, team/RayJob/demo"),
        (dumped(CLUSTER | {"spec": {"workerGroupSpecs": {}}}), "must be a list, not a mapping"),
        (edited(("  name: demo\n", "")), "line 3: metadata.name: this key is required"),
        (edited(("Seconds: 120", "Seconds: 2m")), "line 11: spec.autoscalerOptions.idleTimeoutSe"),
        (edited(("{zone: east}", "{zone: east")), "line 24"),
    ],
    ids=lambda value: value[:30],
)
def test_file_with_no_one_cluster_is_refused_with_the_cause(text, message):
    with pytest.raises(InvalidInputError, match=r"^m\.yaml") as caught:
        parse_config(text, "m.yaml")
    assert message in str(caught.value)


def test_name_chooses_among_several():
    text = dumped(CLUSTER, JOB, CLUSTER | {"metadata": {"name": "demo", "namespace": "b"}})
    assert parse_config(text, "m", name="rayjob/demo").kind == "RayJob"
    assert parse_config(text, "m", name="b/demo").namespace == "b"
    assert parse_config(text, "m", name="team/RayCluster/demo").namespace == "team"
    with pytest.raises(InvalidInputError, match="holds 3 clusters"):
        parse_config(text, "m", name="demo")
    with pytest.raises(InvalidInputError, match="no cluster named 'other'"):
        parse_config(text, "m", name="other")
    with pytest.raises(InvalidInputError, match="not 'other'"):
        parse_config(LAUNCHER, "m", name="other")


def test_launcher_file_that_mentions_a_kind_is_no_manifest():
    config = parse_config(f"{LAUNCHER}metadata: {{kind: RayCluster}}\n", "c.yaml")
    assert (config.kind, config.namespace) == ("launcher", "")


def annotated(policy):
    return edited(("team", f"team\n  annotations:\n    heliostat/policy: {policy}"))


@pytest.mark.parametrize("policy", ["|\n      prices: {gpu: 2}", """'{"prices": {"gpu": 2}}'"""])
def test_policy_comes_from_the_annotation_unless_one_is_given(policy):
    assert parse_config(annotated(policy), "m").spec.node_types["gpu"].price_per_hour == 2
    config = parse_config(annotated(policy), "m", Document.parse("prices: {gpu: 3}", "p"))
    assert config.spec.node_types["gpu"].price_per_hour == 3
    assert config.warnings == (
        "m, line 7: metadata.annotations.heliostat/policy is not used, since p is given",
    )


@pytest.mark.parametrize(
    ("policy", "message"),
    [("'price: {}'", "did you mean 'prices'"), ("{prices: {}}", "must be text that holds YAML")],
)
def test_bad_policy_names_the_annotation(policy, message):
    with pytest.raises(InvalidInputError, match=f"line 7: metadata.annotations.*{message}"):
        parse_config(annotated(policy), "m")
