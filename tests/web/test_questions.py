"""The main questions, answered by clicking from the list of clusters.

All that the hub knows came from a cluster's four services, beside a stand-in for the GCS. They ran
in virtual time, for some minutes that have just ended.
"""

import asyncio
import csv
import re
import time

import pytest
from playwright.async_api import expect

from tests.cli.processes import heliostat
from tests.hub.rig import HubProcess
from tests.hub_sender.rig import Site as Reporting
from tests.hub_sender.test_beside_scaling import Cluster
from tests.services.test_why_holders import Site as Ray
from tests.state import work
from tests.state.stand_in import stand_in_gcs, want_cpus
from tests.support.memory_grpc import grpc_in_memory
from tests.support.virtual_time import VirtualTimeLoop
from tests.support.waiting import eventually
from tests.web.reading import chart, follow, markers, point_at, rows

RUN_S = 300
AT_MAXIMUM = re.compile(r"gpu\W* is at its maximum of 1")


async def run_cluster(folder, patch):
    reporting = Reporting(folder)
    async with stand_in_gcs() as gcs:
        del gcs.state.node_states[1:]
        ray = Ray(cluster := Cluster(folder / "cluster", patch), gcs)
        ray.policy["prices"] = {"head": 12, "cpu": 60, "gpu": 240}
        cluster.config["available_node_types"]["gpu"]["max_workers"] = 1
        cluster.write_config()
        forgotten = {"name": "embedder", "detached": True, "since_s": ray.ago(9)}
        ended = ray.job("train-7", ended_h=3)
        work.add_actor(gcs, ended, ray.add_node("cpu-kept"), {"CPU": 1}, **forgotten)
        for name, team, node, held in (
            ("etl", "data", "cpu-etl", {"CPU": 4}),
            ("index", "search", "gpu-index", {"CPU": 4, "GPU": 1}),
        ):
            work.add_actor(gcs, work.add_job(gcs, name, team=team), ray.add_node(node), held)
        work.add_actor(gcs, work.add_job(gcs, "finetune", team="data"), None, {"GPU": 1})
        running = cluster.run(reporting.connection, gcs_address=gcs.address, hub_namespace="vision")
        # The hub stops first, and so never hears that the cluster has ended.
        async with running, reporting.hub():
            await asyncio.sleep(RUN_S / 3)
            want_cpus(gcs, 1)
            await asyncio.sleep(10)
            ray.add_node("cpu-1")
            gcs.state.ClearField("pending_resource_requests")
            ray.want(1, {"GPU": 1})
            await asyncio.sleep(RUN_S * 2 / 3)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("questions")
    with (
        pytest.MonkeyPatch.context() as patch,
        grpc_in_memory(),
        asyncio.Runner(loop_factory=lambda: VirtualTimeLoop(ago_s=RUN_S + 40)) as runner,
    ):
        runner.run(run_cluster(folder, patch))
    with HubProcess(folder, "--report-interval", 3600, state_dir=folder / "hub") as process:
        yield process


@pytest.fixture(autouse=True)
async def _signed_in(site, page):
    await site.sign_in(page)


def region(page, name):
    return page.get_by_role("region", name=name)


async def test_why_is_my_job_waiting(page):
    await follow(page, "vision/train")
    await expect(region(page, "What waits")).to_contain_text(AT_MAXIMUM)
    jobs = region(page, "Jobs")
    states = {name: state for name, state, *_ in await rows(jobs)}
    assert states.pop("finetune") == "Waiting"
    assert states == {"etl": "Running", "index": "Running", "train-7": "Left over"}
    await follow(jobs, "finetune")
    await expect(page.get_by_role("heading", level=1)).to_have_text("finetune")
    steps = region(page, "Why it waits").get_by_role("listitem")
    await expect(steps.first).to_contain_text(re.compile(r"Ray.*1 GPU", re.DOTALL))
    await expect(steps.filter(has_text="Heliostat").first).to_contain_text(AT_MAXIMUM)


async def test_what_keeps_this_node(page):
    await follow(page, "vision/train")
    await follow(page, "All nodes")
    await follow(page, "cpu-kept")
    holders = region(page, "What holds it")
    ((job, what, _, so_far),) = await rows(holders)
    assert job == "train-7"
    assert what.startswith("detached actor embedder, from job train-7, which ended 3.1 h ago")
    assert float(so_far) == pytest.approx(60 * (3 + RUN_S / 3600), rel=0.01)
    await expect(page.get_by_role("main")).to_contain_text("only for work that is left over")
    await follow(holders, "train-7")
    await follow(region(page, "What it holds"), "cpu-kept")
    await expect(page.get_by_role("heading", level=1)).to_have_text("cpu-kept")


async def download(page):
    async with page.expect_download() as started:
        await page.get_by_role("link", name="CSV").click()
    return (await (await started.value).path()).read_text()


@pytest.mark.parametrize(
    ("clicks", "flags"),
    [([], ["--by", "team"]), (["Job", "Idle shared out"], ["--by", "job", "--share-idle"])],
)
async def test_what_did_my_team_spend(page, hub, clicks, flags):
    await follow(page, "Costs")
    for each in clicks:
        await follow(page, each)
    by = flags[1]
    table = {
        name.split("\n")[0]: float(cost)
        for name, cost, *_ in await rows(region(page, f"Cost by {by}"))
    }
    drawn = await (await chart(page, f"Cost by {by}")).evaluate("plot => plot.data")
    in_file = csv.DictReader((await download(page)).splitlines())
    in_file = {x[by]: float(x["cost"]) for x in in_file if x["cost"] and float(x["cost"])}
    assert {x["name"]: sum(x["y"]) for x in drawn} == pytest.approx(in_file, abs=0.001)
    assert table == pytest.approx(in_file, abs=0.0051)
    if by == "team":
        # Each holds a whole node, at 1 and at 4 a minute. The last minute has not been reported.
        assert table["search"] == pytest.approx(4 * table["data"], rel=0.02)
        assert RUN_S / 60 - 2 < table["data"] < RUN_S / 60 + 0.5

    since, until = (time.strftime("%FT%TZ", time.gmtime(time.time() - x)) for x in (7200, 1))
    await page.goto(f"{page.url}{'&' if clicks else '?'}since={since}&until={until}")
    command = "cost", *flags, "--since", since, "--until", until, "--output", "csv"
    done = await asyncio.to_thread(heliostat, *command, env=hub.env)
    assert (done.returncode, await download(page)) == (0, done.stdout)


async def test_marker_on_the_timeline_leads_to_its_decision(page):
    await follow(page, "vision/train")
    nodes = await chart(page, "Nodes")
    place = await point_at(markers(nodes).first)
    await expect(nodes).to_contain_text("launch 1 x cpu")
    async with page.expect_event("load"):
        await page.mouse.click(*place)
    await expect(page).to_have_title(re.compile("^Decision"))
    steps = region(page, "How it came about").get_by_role("listitem")
    await expect(steps).to_contain_text(["4 CPU", "Heliostat", "Provider"])


async def test_command_of_a_saving_is_copied(page, hub):
    await page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    async with hub.client() as client:
        (found,) = (x for x in (await client.savings()).savings if "embedder" in x.saving.summary)
    command = next(each.command for each in found.saving.steps if each.command)
    await follow(page, "Savings")
    saving = page.get_by_role("article").filter(has_text="embedder")
    await saving.get_by_role("button", name="Copy").first.click()
    pasted = await eventually(lambda: page.evaluate("navigator.clipboard.readText()"), "the copy")
    assert pasted == command
