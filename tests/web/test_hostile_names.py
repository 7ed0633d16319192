"""Whatever a cluster reports stays text on every page, and the links that hold it work."""

import asyncio
import time

import pytest
from google.protobuf.timestamp_pb2 import Timestamp
from playwright.async_api import expect

from heliostat.api.autoscaler.v1.autoscaler_pb2 import ExplainResponse, Status
from heliostat.api.autoscaler.v1.listings_pb2 import JobSummary, NodeSummary
from heliostat.api.autoscaler.v1.savings_pb2 import ListSavingsResponse
from heliostat.api.hub.v1 import report_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.explain.clock_marks import pack
from heliostat.words.text import plain
from tests.hub.company import send
from tests.hub.rig import MARK, HubProcess, hour, info, report, status, step
from tests.web.reading import chart, follow, markers, point_at, press, rows

# A tooltip shows the first 48 characters. The hub takes 256.
NAME = (
    '../<a href="/x">%{x}</a>&lt;\u202e\n</script>\'"><img src=x onerror=alert(1)>`<b>`\x1b'
    "/..\\%2e%00?cluster=a&b=c#d+e (f) "
).ljust(256, "W")
SHOWN = plain(NAME)
MADE_BY_A_NAME = 'img[src="x"], a[href$="/x"], a[*|href$="/x"], code b, [onerror]'


def filled(message, name, **fields):
    """Every text in it, at any depth, is `name`. Every list and map has one entry."""
    if isinstance(message, Timestamp):
        message.FromSeconds(int(time.time()) - 1)
        return message
    for field in message.DESCRIPTOR.fields:
        value, inner = getattr(message, field.name), field.message_type
        simple = {field.CPPTYPE_STRING: name, field.CPPTYPE_BOOL: False}.get(field.cpp_type, 1)
        if field.type == field.TYPE_BYTES:
            continue
        if inner and inner.GetOptions().map_entry:
            if (entry := inner.fields_by_name["value"]).message_type:
                filled(value[name], name)
            else:
                value[name] = name if entry.type == entry.TYPE_STRING else 1
        elif inner:
            filled(value.add() if field.is_repeated else value, name)
        elif field.is_repeated:
            value.append(simple)
        else:
            setattr(message, field.name, simple)
    for key, value in fields.items():
        setattr(message, key, value)
    return message


def hostile_report(name):
    explained = report_pb2.Explanations(mark=MARK, time=filled(Timestamp(), name))
    explained.jobs.jobs.append(filled(JobSummary(), name))
    explained.nodes.nodes.append(filled(NodeSummary(), name, state="busy"))
    explained.nodes.total = 1
    explained.of_nodes[name].CopyFrom(filled(ExplainResponse(), name, decision_id=""))
    explained.of_jobs[name].work.extend(explained.of_nodes[name].work)
    cost = step(hour(), 3, team=name, job=name)
    cost.charges[0].app = cost.charges[0].node_type = cost.entries[0].node_type = name
    texts = dict.fromkeys(("application", "deployment", "model_id", "gpu_type"), name)
    decided = {"decision_id": "d" * 32, "from_state": 0, "to_state": 0}
    return report(
        info(name, name, owner_kind=name, owner_name=name, uid=name[::-1]),
        status=filled(Status(), name),
        savings=filled(ListSavingsResponse(), name),
        models={"records": [{"model": texts | {"architecture": name}, "live": True}]},
        events=[
            filled(telemetry_pb2.Event(), name, id=str(kind), kind=kind, **decided)
            for kind in (telemetry_pb2.EVENT_KIND_LAUNCH, telemetry_pb2.EVENT_KIND_INSTANCE)
        ],
        cost_steps=[cost],
        explanations=pack(explained),
    )


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with HubProcess(tmp_path_factory.mktemp("hostile"), "--report-interval", 3600) as process:
        asyncio.run(send(process, [hostile_report(NAME), report(status=status())]))
        yield process


async def test_name_stays_text_on_every_page_and_fits_a_narrow_screen(site, page, faults):
    main, tried = page.get_by_role("main"), set()

    async def check(heading=None):
        if heading:
            await expect(page.get_by_role("heading", level=1)).to_have_text(heading)
        await page.locator("html[data-ready]").wait_for()
        text = await page.locator("body").text_content()
        assert (SHOWN in text, {"\u202e", "\x1b"} & set(text)) == (True, set())
        assert "cannot be shown" not in text
        await expect(page.locator(MADE_BY_A_NAME)).to_have_count(0)
        assert await page.evaluate("document.documentElement.scrollWidth") <= 375, page.url
        links = set(await page.locator("a[href]").evaluate_all("all => all.map((a) => a.href)"))
        links = {each for each in links if each.partition("#")[0] != page.url}
        for link in sorted(links - tried):
            assert (await page.request.get(link)).status == 200, (page.url, link)
        tried.update(links)

    await page.set_viewport_size({"width": 375, "height": 700})
    await site.sign_in(page)
    async with page.expect_event("load"):
        await page.get_by_role("combobox", name="Team").select_option(label=SHOWN)
    assert len(await rows(main)) == 1
    await check()
    await follow(main, f"{SHOWN}/{SHOWN}")
    await check(SHOWN)
    tabs, overview = page.get_by_role("navigation", name="Pages of this cluster"), page.url
    await follow(page.get_by_role("region", name="Jobs"), SHOWN)
    await check(SHOWN)
    await page.goto(overview)
    await follow(main, "Decision to", exact=False)
    await check()
    await page.goto(overview)
    await follow(page.get_by_role("region", name="Nodes by type"), SHOWN)
    await page.get_by_role("searchbox").focus()
    await press(page, "Enter")
    await check("Nodes")
    await follow(main, SHOWN)
    await check(SHOWN)
    for each in ("Savings", "Models", "Costs"):
        await follow(tabs, each)
        await check(each)
    await page.goto(f"{site.url}/?q=WWW")
    await expect(main).to_contain_text(f"Matching jobs and apps: {SHOWN}")
    await check("Clusters")
    await page.goto(f"{site.url}/costs?by=job")
    await check("Costs")
    faults.allow("status of 404")
    await page.goto(overview)
    await page.get_by_role("searchbox").fill(f"no {SHOWN}")
    await press(page, "Enter")
    await check("Not found")


async def test_name_stays_text_in_the_tooltips_of_charts(site, page):
    await site.sign_in(page, "/costs?since=3h")
    bars = await chart(page, "Cost by team")
    await point_at(bars)
    await expect(bars.locator(".hoverlayer")).to_contain_text(SHOWN[:40])
    await expect(page.locator(MADE_BY_A_NAME)).to_have_count(0)
    await follow(page, "Clusters")
    await follow(page, SHOWN, exact=False)
    nodes = await chart(page, "Nodes")
    await point_at(markers(nodes))
    await expect(nodes.locator(".hoverlayer")).to_contain_text(f"launch 1 x {SHOWN[:33]}")
    await expect(page.locator(MADE_BY_A_NAME)).to_have_count(0)
