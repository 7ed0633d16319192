"""The machine's Chromium, and a record of all that a page must never do."""

import contextlib
import re
import shutil
from urllib.parse import urlsplit

from tests.support.programs import missing

TIMEOUT_MS = 60_000

_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]
# Chromium does not print every violation by itself.
_PRINT_VIOLATIONS = """addEventListener("securitypolicyviolation", (event) =>
  console.error(`CSP violation: ${event.effectiveDirective} blocked ${event.blockedURI}`))"""


class Faults:
    """Console errors, uncaught errors, CSP violations, dialogs and requests to other origins."""

    def __init__(self):
        self.origins = set()
        """That of the first request. A test with a second site adds its `scheme://host:port`."""
        self._seen, self._allowed = [], []

    def allow(self, pattern):
        """For one that the test provokes. Chromium prints `status of 503` for such a page."""
        self._allowed.append(pattern)

    def found(self):
        return [x for x in self._seen if not any(re.search(each, x) for each in self._allowed)]

    async def watch(self, context):
        await context.add_init_script(_PRINT_VIOLATIONS)
        context.on("console", self._printed)
        context.on("weberror", lambda error: self._seen.append(f"page error: {error.error}"))
        context.on("dialog", self._opened)
        context.on("request", self._requested)

    def _printed(self, message):
        if message.type == "error":
            self._seen.append(f"console error: {message.text} ({message.location['url']})")

    async def _opened(self, dialog):
        self._seen.append(f"dialog: {dialog.message}")
        await dialog.dismiss()

    def _requested(self, request):
        url = urlsplit(request.url)
        if url.scheme not in ("data", "blob"):
            origin = f"{url.scheme}://{url.netloc}"
            self.origins = self.origins or {origin}
            if origin not in self.origins:
                self._seen.append(f"request to another origin: {request.url}")


@contextlib.asynccontextmanager
async def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        missing("Chromium is not on the PATH: apt-get install chromium")
    from playwright.async_api import async_playwright, expect

    expect.set_options(timeout=TIMEOUT_MS)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=_FLAGS)
        try:
            yield browser
        finally:
            await browser.close()


@contextlib.asynccontextmanager
async def watched_page(browser, faults, **options):
    """It has cookies of its own. `options` are Playwright's, such as `color_scheme`."""
    defaults = {"locale": "en-US", "timezone_id": "UTC"}
    async with await browser.new_context(**defaults | options) as context:
        context.set_default_timeout(TIMEOUT_MS)
        await faults.watch(context)
        yield await context.new_page()
