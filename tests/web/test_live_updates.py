"""An open page follows its hub, keeps the reader's place, and says when it cannot."""

import asyncio
import re
import time

import pytest
from playwright.async_api import expect

from tests.hub.company import send
from tests.hub.rig import READ_TOKEN, HubProcess, event, report, status
from tests.support.waiting import eventually
from tests.web.reading import chart, refresh, refresh_until, rows

READER = "the-token-of-a-reader"


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    (readers := folder / "readers.yaml").write_text(
        f"readers: [{{name: r, token: {READER}, namespaces: [vision]}}]"
    )
    with HubProcess(folder, "--report-interval", 3600, "--readers", readers) as process:
        process.readers = readers
        yield process


@pytest.fixture(autouse=True)
async def _clock_and_cluster(hub, page):
    await page.clock.install()
    await send(hub, [report(status=status(11.25))])


async def test_list_keeps_the_readers_place_while_its_rows_move(hub, site, page):
    await send(hub, [report(f"c{n}", "many", status=status(100 - n)) for n in range(40)])
    await site.sign_in(page, "/?namespace=many")
    search, link = page.get_by_role("searchbox"), page.get_by_role("link", name="many/c20")
    await search.fill("half a wo")
    await send(hub, [report("c0", "many", status=status(123.45))])
    await refresh_until(page, page.get_by_role("cell", name="123.45"))
    await page.keyboard.type("rd")
    await expect(search).to_have_value("half a word")

    await link.focus()
    assert (scrolled := await page.evaluate("scrollY")) > 0
    await send(hub, [report("c20", "many", status=status(81.75))])
    await refresh_until(page, page.get_by_role("cell", name="81.75"))
    names = [name for name, *_ in await rows(page.get_by_role("table"))]
    assert names[18:21] == ["many/c18", "many/c20", "many/c19"]
    await expect(link).to_be_focused()
    await expect(search).to_have_value("half a word")
    assert await page.evaluate("scrollY") == pytest.approx(scrolled, abs=1)


async def test_overview_keeps_what_is_open_while_its_figures_and_charts_change(hub, site, page):
    def launches(*numbers):
        return [event(n, time.time() - 100 + n, f"reason {n}.", count=1) for n in numbers]

    await send(hub, [report("busy", status=status(), events=launches(*range(15)))])
    await site.sign_in(page, "/cluster?cluster=busy&since=15m")
    await page.get_by_text("Show 5 earlier").click()
    await page.get_by_text("Custom").click()
    await page.get_by_label("From").fill("2020-02-03T04:05")
    nodes = await chart(page, "Nodes")

    async def most_nodes():
        values = await nodes.evaluate("plot => plot.data.flatMap((each) => each.customdata ?? [])")
        return max(each or 0 for each in values)

    async def is_drawn_again():
        await send(hub, [report("busy", status=status(nodes=9), events=launches(15))])
        await refresh(page)
        return await most_nodes() > 2

    await eventually(is_drawn_again, "the chart to change")
    await expect(page.get_by_role("link", name=re.compile(r"^Nodes\D+9"))).to_be_visible()
    await expect(page.get_by_text("reason 15.")).to_be_visible()
    await expect(page.get_by_text("reason 0.")).to_be_visible()
    await expect(page.get_by_label("From")).to_be_focused()
    await expect(page.get_by_label("From")).to_have_value("2020-02-03T04:05")


async def test_selected_text_stays_and_the_rest_goes_on_changing(hub, site, page):
    await site.sign_in(page, "/?q=train")
    await page.get_by_role("cell", name="11.25").select_text()
    await send(hub, [report(status=status(22.5, nodes=77))])
    await refresh_until(page, page.get_by_role("cell", name="77", exact=True))
    assert (await page.evaluate("getSelection().toString()")).strip() == "11.25"
    await page.get_by_role("heading", level=1).click()
    await refresh_until(page, page.get_by_role("cell", name="22.50"))


async def test_hub_goes_away_and_comes_back(hub, site, page, faults):
    faults.allow("status of 503")
    await site.sign_in(page, "/cluster?cluster=train")
    stale = page.get_by_role("alert")
    await asyncio.to_thread(hub.stop)
    try:
        await refresh_until(page, stale)
        await expect(stale).to_contain_text(re.compile(rf"Not updated since \d.*{hub.address}"))
        await expect(page.get_by_role("link", name="Cost an hour")).to_contain_text("11.25")
        late = await page.context.new_page()
        assert (await late.goto(page.url)).status == 503
        await expect(late.get_by_role("main")).to_contain_text(hub.address)
    finally:
        await asyncio.to_thread(hub.start)
    await send(hub, [report(status=status(22.5))])
    for each in (late, page):
        await refresh_until(each, each.get_by_role("link", name="Cost an hour 22.50"))
        await expect(each.get_by_role("alert")).to_be_hidden()
        await expect(each).to_have_title(re.compile("^train"))
        await chart(each, "Nodes")


async def test_web_server_goes_away_and_comes_back(hub, site, page, faults):
    faults.allow("ERR_CONNECTION_REFUSED")
    await site.sign_in(page, "/?q=train")
    stale = page.get_by_role("alert")
    await site.stop()
    await refresh_until(page, stale)
    await expect(stale).to_contain_text("The web server does not answer")
    await expect(page.get_by_role("cell", name="11.25")).to_be_visible()
    await send(hub, [report(status=status(22.5))])
    await site.start()
    await refresh_until(page, page.get_by_role("cell", name="22.50"))
    await expect(stale).to_be_hidden()


async def test_revoked_token_stops_an_open_page(hub, site, page, faults):
    faults.allow("status of 401")
    await site.sign_in(page, "/?q=train", READER)
    hub.readers.write_text("readers: []")
    await refresh_until(page, page.get_by_text("You are no longer signed in"))
    await send(hub, [report(status=status(22.5))])
    await refresh(page)
    await page.get_by_role("link", name="Sign in again").hover()
    assert "22.50" not in await page.content()
    await page.get_by_role("link", name="Sign in again").click()
    await expect(page.get_by_role("alert")).to_contain_text("does not accept the token")
    await page.get_by_label("Token").fill(READ_TOKEN)
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("cell", name="22.50")).to_be_visible()
    await expect(page.get_by_role("searchbox")).to_have_value("train")
