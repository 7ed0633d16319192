"""A page's figures agree with its own lists and with the API, and the past is not shown as live."""

import asyncio
import html
import re
from urllib.parse import parse_qs

import pytest

from heliostat.explain.clock_marks import pack
from heliostat.rpc.concurrency import MAX_QUERIES
from tests.hub import company
from tests.hub.rig import READ_TOKEN, explanations, hour, report, running_hub, status, step
from tests.web.test_states import words
from tests.web.visitor import bearer, of_hub, visiting


@pytest.fixture
async def hub(tmp_path):
    """`read` gives the words on one of its pages."""
    async with running_hub(tmp_path) as it, visiting(of_hub(it)) as it.client:

        async def read(path, **query):
            return words(await it.client.get(path, params=query))

        it.client.headers.update(bearer(READ_TOKEN))
        it.read = read
        yield it


async def test_only_work_counts_as_waiting(hub):
    demand = [
        {"kind": f"DEMAND_KIND_{kind}", "description": "{1 CPU}", "count": count}
        for kind, count in {"REQUEST": 3, "FLOOR": 40, "SPARE": 500}.items()
    ]
    await hub.report(report(status=status(demand=demand, plan={"unmet": demand[2:]})))
    assert "Waiting 3 all have a node coming" in await hub.read("/cluster", cluster="train")


async def test_jobs_of_a_cluster_that_has_ended_neither_run_nor_wait(hub):
    found = explanations(["tune", "etl"])
    found.jobs.jobs[0].pending = 2
    await hub.report(report(status=status(), explanations=pack(found), goodbye=True))
    said = await hub.read("/cluster", cluster="train")
    assert ("tune Was waiting" in said, "etl Was running" in said) == (True, True)


async def test_a_job_with_only_its_totals_reported_has_its_count_of_waiting_work(hub):
    found = explanations(["tune"])
    found.jobs.jobs[0].pending = 7
    del found.of_jobs["tune"]
    await hub.report(report(status=status(), explanations=pack(found)))
    assert "Waiting 7 tasks" in await hub.read("/job", cluster="train", name="tune")


async def test_list_of_nodes_says_why_it_may_be_out_of_date(hub):
    found = explanations(nodes=["cpu-1"])
    found.nodes.warnings.append("the list may be out of date: the GCS is down")
    await hub.report(report(status=status(), explanations=pack(found)))
    assert "out of date: the GCS is down" in await hub.read("/nodes", cluster="train")


async def test_estimates_stay_marked_once_a_cluster_has_ended(hub):
    last = status(cost={"per_hour": 1, "estimated_per_hour": 1})
    await hub.report(report(status=last, cost_steps=[step(hour(), 12)], goodbye=True))
    said = await hub.read("/", show="ended")
    assert ("*12.00" in said, "* marks an estimate" in said) == (True, True)


async def test_each_row_of_costs_links_to_its_own_job(hub):
    jobs = {"a": "tune", "b": "tune", "c": "vision/tune", "d": "etl (d)"}
    for cluster, job in jobs.items():
        await hub.report(report(cluster, cost_steps=[step(hour(), 1, job=job)]))
    page = await hub.client.get("/costs", params={"by": "job"})
    links = [parse_qs(html.unescape(x)) for x in re.findall(r'href="/job\?(.*?)"', page.text)]
    assert sorted(each["name"][0] for each in links) == sorted(jobs.values())


async def test_a_week_of_silence_needs_no_more_attention(tmp_path):
    lost = lambda: report("lost", status=status())  # noqa: E731
    await company.earlier(tmp_path, 10 * 86_400, lost, goes_silent=True)
    async with running_hub(tmp_path) as hub, visiting(of_hub(hub)) as client:
        client.headers.update(bearer(READ_TOKEN))
        await hub.report(report(status=status(problem="it is down")))
        for query in ({}, {"q": "lost"}, {"show": "ended"}):
            said = words(await client.get("/", params=query))
            assert "Need attention 1 1 unhealthy Healthy" in said
            assert "1 silent for over a week" in said
    assert ("vision/lost" in said, "vision/train" in said) == (True, False)


async def test_many_pages_at_once_wait_their_turn(hub):
    await hub.report(report(status=status()))
    pages = await asyncio.gather(
        *(hub.read("/cluster", cluster="train") for _ in range(MAX_QUERIES))
    )
    assert [each for each in pages if "cannot be shown" in each or "Timeline" not in each] == []
