"""`heliostat check` on all the clusters that kubectl lists."""

import copy
import json
import tracemalloc

import pytest
import yaml
from typer.testing import CliRunner

from heliostat.config.kuberay import object_stream
from heliostat.config.parsing import yaml_limits
from heliostat.errors import InvalidInputError
from heliostat_cli.main import app
from tests.config.manifests import MANIFEST, check, edited

SERVICE = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "demo"}}
VISITING_JOB = {
    "apiVersion": "ray.io/v1",
    "kind": "RayJob",
    "metadata": {"name": "visitor"},
    "spec": {"clusterSelector": {"ray.io/cluster": "a"}},
}


def cluster(name, *edits, kind="RayCluster"):
    made = yaml.safe_load(edited(("name: demo", f"name: {name}"), *edits))
    key = {"RayJob": "rayClusterSpec", "RayService": "rayClusterConfig"}.get(kind)
    return made | {"kind": kind, "spec": {key: made["spec"]} if key else made["spec"]}


def listed(*items):
    """With its keys in kubectl's order, where `kind` comes after the items."""
    return {"apiVersion": "v1", "items": list(items), "kind": "List", "metadata": {}}


def dumped(*documents):
    return yaml.dump_all(documents, Dumper=yaml.CSafeDumper)


def run(text, *args):
    return CliRunner().invoke(app, ["check", "-", *args], input=text, catch_exceptions=False)


def report(text, *args):
    result = run(text, "--output", "json", *args)
    return result.exit_code, json.loads(result.stdout)


def verdicts(data):
    return {each["name"]: each["sound"] for each in data["clusters"]}


FAULTY = cluster("faulty", ("minReplicas: 1", "minReplicas: 77"))
UNREADABLE = cluster("unreadable", ("Seconds: 120", "Seconds: 2m"))
MIXED = [
    cluster("a"),
    UNREADABLE,
    FAULTY,
    SERVICE,
    VISITING_JOB,
    cluster("job", kind="RayJob"),
    cluster("serve", kind="RayService"),
]


@pytest.mark.parametrize(
    "text",
    [
        dumped(listed(*MIXED)),
        dumped(listed(*MIXED)).replace("\n", "\r\n"),
        json.dumps(listed(*MIXED), indent=4),
        json.dumps(listed(*MIXED, SERVICE | {"note": "\N{ROCKET}"}), indent="\t"),
        json.dumps(MIXED),
        "\n".join(map(json.dumps, MIXED)),
        dumped(*MIXED),
        "%YAML 1.1\n---\n" + dumped(listed(*MIXED[:3]), None, listed(), listed(*MIXED[3:])),
        dumped(listed(*MIXED[:3])) + dumped(listed(*MIXED[3:])),
    ],
    ids=["yaml", "crlf", "json", "escapes", "array", "jq", "documents", "lists", "appended"],
)
def test_each_cluster_is_reported_although_one_is_faulty_and_one_unreadable(text):
    status, data = report(text)
    assert (status, data["sound"]) == (1, False)
    assert verdicts(data) == {"a": True, "faulty": False, "job": True, "serve": True}
    assert [each["kind"] for each in data["clusters"][2:]] == ["RayJob", "RayService"]
    (unreadable,) = data["unreadable"]
    assert (unreadable["namespace"], unreadable["name"]) == ("team", "unreadable")
    assert "autoscalerOptions.idleTimeoutSeconds" in unreadable["error"]
    assert "77" in text.splitlines()[data["clusters"][1]["diagnostics"][0]["line"] - 1]


def test_summary_is_short_and_ends_with_the_worst():
    text = dumped(listed(*MIXED))
    lines = [each.rstrip() for each in run(text).stdout.splitlines()]
    at = 1 + text.splitlines().index("      minReplicas: 77")
    assert lines[:4] == [
        "RayCluster team/a: sound; 2 worker groups, maximum workers 6",
        "RayJob team/job: sound; 2 worker groups, maximum workers 6",
        "RayService team/serve: sound; 2 worker groups, maximum workers 6",
        "RayCluster team/faulty: not sound; 2 worker groups, maximum workers 2",
    ]
    assert lines[4].startswith(f"  Error: line {at}, spec.workerGroupSpecs[0].minReplicas: group")
    assert lines[5] == "RayCluster team/unreadable: cannot be read"
    assert lines[8] == "5 clusters: 3 sound, 1 not sound, 1 unreadable."
    assert lines[10] == "Passed over: 1 RayJob with a clusterSelector and no cluster."


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ("a: {b: c", "expected ',' or '}'"),
        ("a: \x01", "U+0001 is not allowed"),
        ("a: *nowhere", "undefined alias"),
        ("a: !!int many", "does not suit"),
        ("a: &a [*a]", "inside its own anchor"),
        ("a: " + "[" * 200 + "]" * 200, "nested too deeply"),
    ],
)
def test_document_that_is_no_yaml_hides_no_other(broken, cause):
    first = dumped(cluster("a"))
    status, data = report(f"{first}---\nkind: RayCluster\n{broken}\n---\n{dumped(cluster('b'))}")
    (unreadable,) = data["unreadable"]
    assert (status, verdicts(data)) == (1, {"a": True, "b": True})
    assert cause in unreadable["error"]
    at = first.count("\n") + 3
    assert f"line {at}" in unreadable["error"] or f"line {at + 1}," in unreadable["error"]


@pytest.mark.parametrize("broken", ["*nowhere", "{a: [!!int many]}", "{a: [[*nowhere]], b: 1}"])
def test_item_that_cannot_be_built_hides_no_other(broken):
    a, b = json.dumps(cluster("a")), json.dumps(cluster("b"))
    status, data = report(f"kind: List\nitems:\n- {a}\n- {broken}\n- {b}\n")
    assert (status, verdicts(data)) == (1, {"a": True, "b": True})
    assert ["line 4" in each["error"] for each in data["unreadable"]] == [True]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"kind": "raycluster"}, "did you mean 'RayCluster'"),
        ({"kind": "RayCluster."}, "did you mean 'RayCluster'"),
        ({"kind": None}, "no kind of KubeRay"),
        ({"apiVersion": "Ray.io/v1"}, "must be ray.io/v1"),
    ],
)
def test_cluster_with_a_misspelt_kind_is_not_passed_over(change, cause):
    status, data = report(dumped(listed(cluster("a"), cluster("b") | change)))
    assert (status, verdicts(data)) == (1, {"a": True})
    assert cause in data["unreadable"][0]["error"]


@pytest.mark.parametrize("rereads", [0, 2**20])
def test_list_that_is_cut_off_is_not_sound(rereads, monkeypatch):
    monkeypatch.setattr(object_stream, "_MAX_REREAD_CHARS", rereads)
    status, data = report(json.dumps(listed(cluster("a"), cluster("b")), indent=4)[:-200])
    assert (status, verdicts(data), len(data["unreadable"])) == (1, {"a": True}, 1)


@pytest.mark.parametrize("items", [[], [VISITING_JOB]])
def test_list_with_no_cluster_is_no_failure(items):
    text = dumped(listed(*items))
    assert report(text) == (0, {"sound": True, "clusters": [], "unreadable": []})
    assert "holds no cluster" in run(text).stdout


@pytest.mark.parametrize(
    ("text", "args", "cause"),
    [
        ("", [], "standard input is empty"),
        (dumped(listed(SERVICE)), [], "holds no RayCluster.*only: v1 Service"),
        (dumped(VISITING_JOB), [], "runs on an existing cluster"),
        (dumped(listed(*MIXED)), ["--name", "other"], "no cluster named 'other', only: team/Ray"),
        (dumped(listed(*MIXED)), ["--name", "unreadable"], "idleTimeoutSeconds"),
    ],
    ids=["empty", "other-kinds", "visiting-job", "no-such-name", "named-and-unreadable"],
)
def test_input_with_nothing_to_report_is_refused(text, args, cause):
    with pytest.raises(InvalidInputError, match=cause):
        run(text, *args)


def test_list_of_one_has_the_keys_of_one_cluster_and_of_a_list(tmp_path):
    (tmp_path / "one").write_text(MANIFEST)
    _, alone = check(tmp_path / "one")
    status, data = report(dumped(listed(cluster("demo"))))
    assert (status, "clusters" in alone) == (0, False)
    assert data["node_types"] == data["clusters"][0]["node_types"] == alone["node_types"]


def test_name_gives_the_whole_report_of_one():
    status, data = report(dumped(listed(*MIXED)), "--name", "team/faulty")
    assert (status, data["set_aside"], "clusters" in data) == (1, ["small"], False)
    assert data["diagnostics"][0]["field"] == "items[2].spec.workerGroupSpecs[0].minReplicas"


def test_limits_of_a_file_hold_for_each_object_of_a_list(monkeypatch):
    monkeypatch.setattr(yaml_limits, "MAX_VALUES", 200)
    large = cluster("large") | {"status": {"history": list(range(200))}}
    status, data = report(dumped(listed(cluster("a"), large, *map(cluster, "bcd"))))
    assert (status, list(verdicts(data))) == (1, list("abcd"))
    assert "limit of 200 keys and values" in data["unreadable"][0]["error"]


@pytest.mark.parametrize(("limit", "value"), [("MAX_OBJECTS", 2), ("MAX_LIST_VALUES", 250)])
def test_list_beyond_its_own_limits_is_refused(limit, value, monkeypatch):
    monkeypatch.setattr(object_stream, limit, value)
    assert report(dumped(listed(*map(cluster, "ab"))))[0] == 0
    with pytest.raises(InvalidInputError, match="check one namespace at a time"):
        run(dumped(listed(*map(cluster, "abc"))))


def test_memory_does_not_grow_with_the_objects_that_have_been_read():
    one = cluster("a")

    def peak_bytes(count):
        text = dumped(listed(*(copy.deepcopy(one) for _ in range(count))))
        tracemalloc.start()
        try:
            assert sum(1 for _ in object_stream.read_objects(text, "list")) == count + 1
            return tracemalloc.get_traced_memory()[1] - 2 * len(text)
        finally:
            tracemalloc.stop()

    assert peak_bytes(100) < 3 * peak_bytes(5)
