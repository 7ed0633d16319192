"""The other tests in a browser count on `Faults` to notice what goes wrong."""

from tests.support.waiting import eventually
from tests.web.browser import Faults, watched_page

SITE, OTHER = "http://site.invalid/", "http://other.invalid/"
PAGE = f"""<meta http-equiv="Content-Security-Policy" content="style-src 'none'">
<p style="color: red">text</p><img src="{OTHER}picture">
<script>console.error("printed"); alert("opened"); throw new Error("thrown")</script>"""
EXPECTED = [
    "console error: printed",
    "console error: CSP violation: style-src",
    "dialog: opened",
    "page error: thrown",
    f"request to another origin: {OTHER}picture",
]


async def test_every_kind_of_fault_is_noticed(browser):
    faults = Faults()

    async def has_all():
        return all(any(x.startswith(each) for x in faults.found()) for each in EXPECTED)

    async with watched_page(browser, faults) as page:
        # Every request is answered here, so none leaves the browser.
        await page.route("**", lambda route: route.fulfill(body=PAGE, content_type="text/html"))
        await page.goto(SITE)
        await eventually(has_all, "every fault")
    faults.allow("opened")
    assert [each for each in EXPECTED if each not in str(faults.found())] == ["dialog: opened"]
