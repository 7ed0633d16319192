"""Fixtures for tests in a browser. They use Playwright's async API.

Its sync API keeps an event loop running in the main thread, which would break the async tests.
"""

import pytest

from tests.web.browser import Faults, chromium, watched_page
from tests.web.reading import WebServer


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "browser" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
async def browser():
    async with chromium() as launched:
        yield launched


@pytest.fixture
def faults():
    """It fails the test if a page that it watches has had a fault that was not allowed."""
    seen = Faults()
    yield seen
    assert seen.found() == []


@pytest.fixture
async def page(browser, faults):
    """`watched_page` makes another, or one with other options."""
    async with watched_page(browser, faults) as opened:
        yield opened


@pytest.fixture
async def site(hub, page):
    """That of the module's `hub`. The page closes first, or its next refresh would be a fault."""
    async with WebServer(hub) as running:
        yield running
        await page.context.close()
