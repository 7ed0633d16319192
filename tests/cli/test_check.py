"""`heliostat check`."""

import json
import subprocess

from tests.cli.processes import COMMAND, environment, heliostat
from tests.config.manifests import MANIFEST, check, edited
from tests.support.programs import ROOT


def test_manifest_is_read_from_standard_input():
    result = subprocess.run(
        [*COMMAND, "check", "-", "--output", "json"],
        input=MANIFEST.replace("\n", "\r\n").encode("utf-16"),
        capture_output=True,
        env=environment(),
        timeout=120,
    )
    report = json.loads(result.stdout)
    assert (result.returncode, report["max_workers"], report["idle_timeout_s"]) == (0, 6, 120)
    assert report["node_types"]["gpu"] == {
        "min_workers": 0,
        "max_workers": 2,
        "resources": {"CPU": 4, "GPU": 1, "memory": 8 * 2**30, "accelerator_type:T4": 1},
        "labels": {},
        "idle_timeout_s": 5,
    }
    assert report["planning"]["gpu"]["priority"] == 3


def test_faulty_group_exits_1_and_the_table_has_the_others(tmp_path):
    (tmp_path / "m.yaml").write_text(edited(("zone: east", r'"[red]\e[2J": east')))
    result = heliostat("check", tmp_path / "m.yaml")
    rows = [line.split()[:3] for line in result.stdout.splitlines()]
    assert (result.returncode, ["gpu", "0", "2"] in rows) == (1, True)
    assert r"line 23: spec.workerGroupSpecs[0].labels.[red]\x1b[2J: group 'small'" in result.stdout


def test_file_that_cannot_be_read_exits_2_with_no_report(tmp_path):
    (tmp_path / "m.yaml").write_text("apiVersion: v1\nkind: Service\n")
    result = heliostat("check", tmp_path / "m.yaml", "-o", "json")
    assert (result.returncode, result.stdout) == (2, "")
    assert "holds no RayCluster" in result.stderr


def test_what_the_operator_rejects_exits_1_with_the_whole_report(tmp_path):
    (tmp_path / "m.yaml").write_text(edited(("    version: v2\n", ""), ("    priority: 3\n", "")))
    status, report = check(tmp_path / "m.yaml")
    first = report["diagnostics"][0]
    assert (status, report["sound"], report["set_aside"]) == (1, False, [])
    assert [first[key] for key in ("severity", "code", "group", "line", "field")] == [
        "error",
        "OPERATOR_REJECTS",
        "gpu",
        33,
        "spec.workerGroupSpecs[1].idleTimeoutSeconds",
    ]


def test_launcher_file_is_checked_with_its_policy(tmp_path):
    (tmp_path / "policy").write_text("prices: {gpu: 7}")
    status, report = check(ROOT / "examples" / "cluster.yaml", "--policy", tmp_path / "policy")
    assert (status, report["kind"], report["max_workers"]) == (0, "launcher", 4)
    assert report["node_types"]["head"]["resources"] == {"CPU": 0}
    assert report["planning"]["gpu"]["price_per_hour"] == 7
    assert [each["code"] for each in report["diagnostics"]] == ["POLICY"]
