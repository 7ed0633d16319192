"""`heliostat simulate`."""

import asyncio
import contextlib
import json
import os
import pty
import re
import subprocess
import sys
from html import unescape
from importlib import metadata

import pytest
import yaml

from heliostat.errors import InvalidInputError, UnsupportedError
from heliostat.providers import VERTEX_PROVIDER
from heliostat_cli.commands.simulate.run import compare, read_inputs
from heliostat_cli.options import Output
from heliostat_sim.ray_autoscaler.cloud import ModelCloud
from tests.cli.processes import COMMAND, environment, heliostat
from tests.support.programs import ROOT
from tests.web.browser import Faults, chromium, watched_page

MARKUP = '<script>alert("[red]&")</script>'
TASKS = {"name": "work", "resources": {"CPU": 4}, "count": 2, "runs": "10m"}


def write(path, **document):
    path.write_text(yaml.safe_dump(document))
    return path


@pytest.fixture
def workload(tmp_path):
    return write(tmp_path / "work.yaml", version=1, duration="20m", work=[TASKS])


def config(path, idle_minutes=1, worker="cpu"):
    return write(
        path,
        max_workers=5,
        idle_timeout_minutes=idle_minutes,
        head_node_type="head",
        provider={"type": "aws", "heliostat": {"prices": {worker: 30, "head": 3}}},
        available_node_types={"head": {}, worker: {"resources": {"CPU": 4}}},
    )


def simulated(
    workload, configs, policies=(), *, boot=None, interval=None, html=None, text=False, ray=False
):
    inputs = read_inputs(workload, list(configs), list(policies), None, boot, against_ray=ray)
    compare(inputs, 0, interval, html, Output.TEXT if text else Output.JSON)


def test_configs_are_compared_in_one_json_document(workload, tmp_path):
    quick, slow = config(tmp_path / "quick.yaml"), config(tmp_path / "slow.yaml", 5)
    done = heliostat("simulate", workload, "--config", quick, "--config", slow, "-o", "json")
    assert (done.returncode, done.stderr) == (0, "")
    runs = json.loads(done.stdout)["runs"]
    keys = "starting_cost", "busy_cost", "idle_cost", "cost", "head_cost"
    assert [run["config"] for run in runs] == ["quick", "slow"]
    assert {run["autoscaler"] for run in runs} == {"heliostat"}
    assert [runs[0][key] for key in keys] == pytest.approx([1, 10, 1, 12, 1], abs=0.02)
    assert [runs[1][key] for key in keys] == pytest.approx([1, 10, 5, 16, 1], abs=0.02)
    assert runs[0]["wait_median_s"] == runs[0]["wait_p95_s"] == pytest.approx(61, abs=0.5)
    assert max(point["busy"] for point in runs[0]["series"]) == runs[0]["peak_nodes"] == 2


def test_each_policy_gets_a_run_and_the_boot_time_can_be_set(workload, tmp_path, capsys):
    policies = [write(tmp_path / f"at-{n}.yaml", prices={"cpu": n}) for n in (30, 60)]
    simulated(workload, [config(tmp_path / "c.yaml")], policies, boot="2m")
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert {run["config"]: run["starting_cost"] for run in runs} == {"at-30": 2, "at-60": 4}


def test_a_kuberay_manifest_is_a_config(workload, capsys):
    manifests = (ROOT / "examples" / "kuberay").glob("*.yaml")
    manifest = next(path for path in sorted(manifests) if "kind: RayCluster" in path.read_text())
    write(workload, version=1, duration="5m", work=[TASKS | {"resources": {"CPU": 1}, "count": 4}])
    simulated(workload, [manifest])
    assert json.loads(capsys.readouterr().out)["runs"][0]["peak_nodes"] > 0


def test_the_table_shows_work_that_never_ran_and_why(workload, tmp_path, capsys):
    stuck = TASKS | {"resources": {"GPU": 1}}
    behind = TASKS | {"name": "later", "after_all": "work", "count": 3}
    write(workload, version=1, duration="20m", work=[stuck, behind])
    simulated(workload, [config(tmp_path / "c.yaml")], interval="10s", text=True)
    table = capsys.readouterr().out
    assert re.search(r"never ran +5\b", table)
    assert re.search(r"Wait, p95 +20.0 min", table)
    for note in "2 jobs never ran", "3 jobs stayed behind", "end: {1 GPU}", "only every 10 s":
        assert note in table


def test_names_stay_text_on_a_terminal(workload, tmp_path, capsys):
    write(workload, version=1, duration="20m", name=MARKUP, work=[TASKS | {"name": MARKUP}])
    simulated(workload, [config(tmp_path / "c.yaml", worker=MARKUP)], text=True)
    assert MARKUP in capsys.readouterr().out


@pytest.mark.slow
async def test_the_page_draws_its_charts_with_no_network_and_names_stay_text(workload, tmp_path):
    work = [TASKS | {"name": MARKUP}]
    write(workload, version=1, duration="20m", name=MARKUP, description=MARKUP, work=work)
    configs = [config(tmp_path / '"><b>.yaml', worker=MARKUP), config(tmp_path / "c.yaml")]
    report, faults, requests = tmp_path / "report.html", Faults(), []
    await asyncio.to_thread(simulated, workload, configs, html=report)
    async with chromium() as browser, watched_page(browser, faults, offline=True) as page:
        page.on("request", lambda request: requests.append(request.url))
        await page.goto(report.as_uri())
        await page.wait_for_selector("html[data-ready]")
        assert await page.locator("figure:has(.scatterlayer .trace)").count() == 6
        assert await page.get_by_role("heading", level=1).inner_text() == MARKUP
        assert await page.get_by_role("heading", name='"><b>', exact=True).count() == 1
        assert await page.get_by_role("cell", name=MARKUP, exact=True).count() == 3
    assert (faults.found(), requests) == ([], [report.as_uri()])


def test_a_terminal_gets_a_progress_bar(workload, tmp_path):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "simulate", workload, "--config", config(tmp_path / "mine.yaml")]
    shown, env = b"", environment({"TERM": "xterm"})
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=env) as process:
        os.close(theirs)
        with contextlib.suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
            while more := terminal.read(4096):
                shown += more
    assert process.returncode == 0
    assert re.search(rb"mine.*100%", shown)


def test_ray_runs_the_same_work_on_each_config_at_the_same_prices(workload, tmp_path):
    quick, slow = config(tmp_path / "quick.yaml"), config(tmp_path / "slow.yaml", 5)
    flags = "--config", quick, "--config", slow, "--against-ray", "-o", "json"
    done = heliostat("simulate", workload, *flags)
    assert (done.returncode, done.stderr) == (0, "")
    runs = json.loads(done.stdout)["runs"]
    assert [(run["autoscaler"], run["config"]) for run in runs] == [
        (autoscaler, name) for autoscaler in ("heliostat", "ray") for name in ("quick", "slow")
    ]
    assert all(run.keys() == runs[0].keys() for run in runs)
    assert {(run["jobs"], run["busy_cost"], run["head_cost"]) for run in runs} == {(2, 10, 1)}
    assert 1 <= runs[2]["idle_cost"] < 5 <= runs[3]["idle_cost"]


@pytest.mark.parametrize(
    ("prices", "expected"), [((30, 30), {"c": 10}), ((30, 60), {"p0": 10, "p1": 20})]
)
def test_ray_runs_again_only_for_a_policy_with_other_prices(
    workload, tmp_path, capsys, prices, expected
):
    policies = [
        write(tmp_path / f"p{n}.yaml", prices={"cpu": price}, node_grace_s=60 + n)
        for n, price in enumerate(prices)
    ]
    simulated(workload, [config(tmp_path / "c.yaml")], policies, ray=True)
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert {r["config"]: r["busy_cost"] for r in runs if r["autoscaler"] == "ray"} == expected


def test_the_table_and_the_page_show_both_autoscalers(workload, tmp_path, capsys):
    report = tmp_path / "report.html"
    simulated(workload, [config(tmp_path / "c.yaml")], html=report, text=True, ray=True)
    table = capsys.readouterr().out
    assert re.search(r"Heliostat +Ray\b", table)
    assert re.search(r"against Ray +[-+][0-9.]+%", table)
    charts = map(json.loads, map(unescape, re.findall('data-chart="(.*?)"', report.read_text())))
    dots = [(x["name"], x["is_dashed"]) for c in charts if c["kind"] == "dots" for x in c["series"]]
    assert dots == [("Heliostat", False), ("Ray", True)] * 2


def test_without_ray_the_extra_is_named(workload, tmp_path, monkeypatch):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", absent)
    with pytest.raises(UnsupportedError, match=r"install the `ray` extra, heliostat\[ray\]"):
        simulated(workload, [config(tmp_path / "c.yaml")], ray=True)


def test_a_ray_that_lacks_a_part_is_named(workload, tmp_path, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "2.47.1")
    monkeypatch.delitem(sys.modules, "heliostat_sim.ray_autoscaler.controller", raising=False)
    monkeypatch.setitem(sys.modules, "ray.autoscaler.v2.instance_manager.subscribers", None)
    with pytest.raises(UnsupportedError, match=r"autoscaler of Ray 2\.47\.1 .*; install Ray 2"):
        simulated(workload, [config(tmp_path / "c.yaml")], ray=True)


def test_an_untested_ray_is_used_only_if_it_passes_a_trial(workload, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(metadata, "version", lambda _: "3.0.0.dev0")
    simulated(workload, [config(tmp_path / "c.yaml")], ray=True)
    assert "and this is 3.0.0.dev0" in capsys.readouterr().err
    monkeypatch.setattr(ModelCloud, "launch", lambda *_, **__: None)
    with pytest.raises(UnsupportedError, match="did not add a node"):
        simulated(workload, [config(tmp_path / "c.yaml")], ray=True)


def test_a_config_that_is_not_modelled_for_ray_is_named_before_anything_runs(
    workload, tmp_path, capsys
):
    path = config(tmp_path / "c.yaml")
    vertex = f"type: {VERTEX_PROVIDER}\n  project: demo-project\n  location: us-central1"
    path.write_text(path.read_text().replace("type: aws", vertex))
    with pytest.raises(InvalidInputError, match=r"c\.yaml: .* not modelled for Ray"):
        simulated(workload, [path], ray=True)
    assert capsys.readouterr().out == ""


def test_a_job_list_with_numbers_that_are_no_resource_is_refused(workload, tmp_path):
    (tmp_path / "jobs.csv").write_text("at_s,runs_s,CPU,priority\n0,60,1,3\n")
    write(workload, version=1, duration="5m", jobs="jobs.csv")
    with pytest.raises(InvalidInputError, match="line 1, column 'priority': a column of numbers"):
        simulated(workload, [config(tmp_path / "c.yaml")])


def test_a_supply_for_an_unknown_type_is_warned_of(workload, tmp_path, capsys):
    provider = {"node_types": {"cpus": {"capacity": 0}}}
    write(workload, version=1, duration="1m", work=[TASKS], provider=provider)
    simulated(workload, [config(tmp_path / "c.yaml")])
    assert "cpus is in no config (did you mean 'cpu'?)" in capsys.readouterr().err


def test_bad_flags_are_named_before_anything_runs(workload, tmp_path, capsys):
    one = [config(tmp_path / "c.yaml")]
    for configs, options, message in [
        (one, {"boot": "90"}, "--boot must be a time with a unit"),
        (one, {"interval": "5ms"}, "at least 1s"),
        (one, {"html": one[0]}, "one of the inputs"),
        (one, {"html": tmp_path / "no" / "r.html"}, "a folder that exists"),
        (one * 9, {}, "up to 8"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            simulated(workload, configs, **options)
    assert capsys.readouterr().out == ""
