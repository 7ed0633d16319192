"""The site of a hub process, and what a reader does with it in a browser.

async with WebServer(hub) as site:
    await site.sign_in(page, "/costs")
    await refresh(page)
"""

import contextlib

from heliostat.rpc.hub_connection import HubConnection
from heliostat_web.server import serving
from heliostat_web.settings import SiteSettings
from heliostat_web.upstream import Target
from tests.hub.rig import READ_TOKEN
from tests.support.ports import free_address
from tests.support.waiting import eventually


class WebServer:
    """It can be stopped, and started again on the same port."""

    def __init__(self, hub):
        connection = HubConnection(hub.address, ca_file=hub.ca_file, plaintext=not hub.ca_file)
        self._target, self._settings = Target(hub=connection), SiteSettings(free_address())
        self._running = contextlib.AsyncExitStack()
        self.url = f"http://{self._settings.listen}"

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def start(self):
        await self._running.enter_async_context(serving(self._target, self._settings))

    async def stop(self):
        await self._running.aclose()

    async def sign_in(self, page, path="/", token=READ_TOKEN):
        """Opens the link, which leads through the form."""
        await page.goto(self.url + path)
        await page.get_by_label("Token").fill(token)
        await press(page, "Enter")


async def press(page, key):
    """For a key that leads to another page."""
    async with page.expect_event("load"):
        await page.keyboard.press(key)


async def follow(within, name, *, role="link", exact=True):
    """`within` is a page or a part of one. Clicks, and waits for the next page."""
    async with getattr(within, "page", within).expect_event("load"):
        await within.get_by_role(role, name=name, exact=exact).first.click()


async def refresh(page):
    """Skips to the page's next request for itself. It needs `page.clock.install()`."""
    asked = []

    def note(request):
        if "x-heliostat-refresh" in request.headers:
            asked.append(request)

    async def has_asked():
        await page.clock.fast_forward(5000)
        return asked

    page.on("request", note)
    await eventually(has_asked, "the page to refresh")
    page.remove_listener("request", note)
    if response := await asked[0].response():
        await response.finished()


async def refresh_until(page, locator):
    async def holds():
        await refresh(page)
        return await locator.is_visible()

    await eventually(holds, f"{locator} to appear", timeout_s=90)


async def chart(page, title):
    """Returns it once it is drawn."""
    found = page.get_by_role("img", name=f"Chart: {title}")
    await found.locator(".trace").first.wait_for(state="attached")
    await found.scroll_into_view_if_needed()
    return found


async def point_at(shape, across=0.5):
    """A chart has a sheet over its shapes that takes the pointer, so `hover` cannot be used."""
    box = await shape.bounding_box()
    place = box["x"] + box["width"] * across, box["y"] + box["height"] / 2
    await shape.page.mouse.move(*place)
    return place


def markers(drawn):
    return drawn.locator(".xy2 .point")


async def rows(table):
    """The text of each cell of each row that has a header of its own, which leaves out totals."""
    found = table.get_by_role("row").filter(has=table.page.get_by_role("rowheader"))
    return await found.evaluate_all("x => x.map(r => [...r.cells].map(c => c.innerText.trim()))")
