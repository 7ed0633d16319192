"""The main questions, followed by clicking, on real Ray with real services and `heliostat ui`.

One job's actor holds half of the only node that the cluster may have, and another job waits for all
of it. Their names are as awkward as a user could make them.
"""

import contextlib
import csv
import io
import json
import re
from types import SimpleNamespace

import pytest
from playwright.async_api import expect

from heliostat.api.telemetry.v1.telemetry_pb2 import EVENT_KIND_LAUNCH
from tests.e2e.libraries import cluster_for
from tests.e2e.processes import HELIOSTAT, Driver
from tests.support.ports import free_address
from tests.support.waiting import wait_until
from tests.web.reading import chart, point_at

pytestmark = pytest.mark.ray

HOLDING = "../a&name=b#c%2F?<img src=x onerror=alert(1)>"
WAITING = "=1+1 \"'</script><script>alert(2)</script>\u200f\u202e%"
TEAM = "=SUM(A1),\"<b>'x'</b></script>\u200f&#35;../%s"
ACTOR = '="><svg onload=alert(3)>\u202e`%20`&amp;#../'
# The node costs 1 a second, so that a few seconds show in every figure.
PRICES = {"small": 3600, "head": 0}


def shown(name):
    """Marks that would turn the text after them around are spelt out."""
    return name.replace("\u200f", "\\u200f").replace("\u202e", "\\u202e")


def start_job(cluster, program, name, **metadata):
    config = {"metadata": {"job_submission_id": name, **metadata}, "runtime_env": {}}
    env = cluster.head.env | {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(config)}
    (folder := cluster.folder / program).mkdir()
    return contextlib.closing(Driver(env, folder, f"{program}.py"))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with (
        cluster_for("ray_program.py", tmp_path_factory.mktemp("site")) as cluster,
        start_job(cluster, "job_program", HOLDING, team=TEAM) as holding,
        start_job(cluster, "ray_program", WAITING) as waiting,
    ):
        cluster.configure({"small": {"resources": {"CPU": 2}, "max_workers": 1}}, prices=PRICES)
        server, address = cluster.run(), free_address()
        command = ["ui", "--listen", address, "--address", server.address]
        ui = cluster.start("ui", address, HELIOSTAT, *command)
        holding("start_actor", num_cpus=1, name=ACTOR)
        waiting("submit_tasks", count=3, num_cpus=2)
        wait_until(lambda: TEAM in [x.name for x in cluster.cost("team").groups], "a charge")
        (link,) = wait_until(lambda: re.findall(r"http://\S+=\S+", ui.log.read_text()), "the link")
        (node,), (launch,) = cluster.live_workers(), cluster.events(EVENT_KIND_LAUNCH)
        yield SimpleNamespace(cluster=cluster, link=link, node=node, launch=launch.decision_id)


@pytest.fixture
async def page(page, site):
    await page.goto(site.link)
    await expect(heading(page)).to_have_text("e2e")
    return page


def heading(page):
    return page.get_by_role("heading", level=1)


def region(page, name):
    return page.get_by_role("region", name=name)


def link(within, name):
    return within.get_by_role("link", name=shown(name), exact=True)


def row(within, text):
    return within.get_by_role("row").filter(has_text=shown(text))


async def test_why_is_my_job_waiting(page):
    jobs = region(page, "Jobs")
    await expect(region(page, "What waits")).to_contain_text("3 tasks or actors")
    await expect(row(jobs, WAITING)).to_contain_text("Waiting")
    await expect(row(jobs, "3 pending since")).to_contain_text("maximum")

    await link(jobs, WAITING).click()
    await expect(heading(page)).to_have_text(shown(WAITING))
    steps = region(page, "Why it waits").get_by_role("listitem")
    await expect(steps).to_contain_text(
        ["held_task", "TYPE_MAXIMUM", "raise the type's max_workers"]
    )

    # A colleague gets the address, and someone else searches for the name.
    await page.goto(page.url)
    await expect(heading(page)).to_have_text(shown(WAITING))
    await link(page, "Overview").click()
    await page.get_by_role("searchbox").fill(WAITING)
    await page.keyboard.press("Enter")
    await expect(region(page, "Why it waits")).to_contain_text("TYPE_MAXIMUM")


async def test_what_keeps_this_node(page, site):
    await link(page.get_by_role("navigation", name="Pages"), "Nodes").click()
    await expect(row(page, site.node)).to_contain_text("50%")
    await link(page, site.node).click()
    await expect(heading(page)).to_have_text(site.node)
    holders = region(page, "What holds it")
    await expect(row(holders, ACTOR)).to_contain_text("1 of 2 CPUs")
    await expect(row(holders, ACTOR).get_by_role("cell", name="1,800.00")).to_be_visible()

    await link(holders, HOLDING).click()
    await expect(heading(page)).to_have_text(HOLDING)
    held = region(page, "What it holds")
    await expect(row(held, ACTOR)).to_contain_text(site.node)
    await link(held, "head").click()
    await expect(heading(page)).to_have_text("head")
    await expect(page.get_by_text("the node is the head").first).to_be_visible()
    await expect(link(region(page, "What holds it"), WAITING)).to_be_visible()

    await link(page, "Overview").click()
    await page.get_by_role("searchbox").fill(ACTOR)
    await page.keyboard.press("Enter")
    await expect(heading(page)).to_have_text(shown(ACTOR))
    await link(region(page, "What it holds"), site.node).click()
    await expect(heading(page)).to_have_text(site.node)


async def test_what_did_my_team_spend(page, site):
    def spent():
        return next(x.cost for x in site.cluster.cost("team").groups if x.name == TEAM)

    await expect(row(region(page, "Jobs"), HOLDING)).to_contain_text(shown(TEAM))
    before = spent()
    await link(page, "Costs").click()
    costs = region(page, "Cost by team")
    await expect(costs.get_by_role("rowheader", name=shown(TEAM), exact=True)).to_be_visible()
    in_table = await row(costs, TEAM).get_by_role("cell").first.inner_text()
    drawn = await chart(page, "Cost by team")
    await point_at(drawn.locator(".point").first)
    await expect(drawn).to_contain_text(shown(TEAM)[:16])
    async with page.expect_download() as started:
        await link(costs, "CSV").click()
    text = (await (await started.value).path()).read_text()
    # The apostrophe keeps a spreadsheet from taking the name for a formula.
    (in_file,) = [x for x in csv.DictReader(io.StringIO(text)) if x["team"] == f"'{shown(TEAM)}"]
    assert 0 < before - 0.01 <= float(in_table) <= float(in_file["cost"]) + 0.01 <= spent() + 0.02

    await link(costs, "Job").click()
    await link(region(page, "Cost by job"), HOLDING).click()
    await expect(heading(page)).to_have_text(HOLDING)
    await expect(page.get_by_role("link", name="Cost so far")).to_be_visible()


async def test_decision_in_the_list_leads_to_its_chain(page, site):
    await region(page, "Decisions").get_by_role("link", name="Decision to launch").click()
    await expect(heading(page)).to_have_text(site.launch[:8])
    steps = region(page, "How it came about").get_by_role("listitem")
    await expect(steps).to_contain_text(["1 CPU", "launched 1 node", site.node, "as alive"])
