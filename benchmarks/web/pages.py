"""The pages to open, what each must show, and the command that answers the same question."""

from collections.abc import Iterator, Sequence
from urllib.parse import parse_qs, urlsplit

from benchmarks.web.site import Page, Site

_OWNERS = ("team", "job", "app")
_TWO_ROWS = '<tr data-key=".*<tr data-key="'


async def of_hub(site: Site, uid: str, days: int) -> list[Page]:
    search = "/?q=no-such-name&show=all"
    groupings = (*_OWNERS, "cluster", "namespace", "node-type")
    return [
        Page("Clusters", "/", _TWO_ROWS, ["status", "--all-clusters"]),
        Page("Clusters, with ended", "/?show=ended", _TWO_ROWS, ["status", "--ended"]),
        Page("A search of all clusters", search, "No cluster matches", in_browser=False),
        *await _of_one_cluster(site, f"/cluster?cluster={uid}", [f"--cluster={uid}"]),
        *_costs(groupings, f"{days}d"),
        *(_hasty(each) for each in _costs(groupings, "24h") if "idle" not in each.path),
        Page("Savings", "/savings", 'class="card saving"', ["savings"]),
        Page("Models", "/models", "LLMServer:chat", ["llm", "list"]),
    ]


async def of_heliostat(site: Site) -> list[Page]:
    return [
        *await _of_one_cluster(site, "/", []),
        *_costs((*_OWNERS, "node-type"), "7d"),
        Page("Savings", "/savings", 'class="card (saving|empty)"', ["savings"]),
        Page("Models", "/models", "No LLM deployment is known", ["llm", "list"]),
    ]


async def _of_one_cluster(site: Site, path: str, flags: Sequence[str]) -> list[Page]:
    """Its other pages are those that a reader would reach by the links."""
    nodes = await site.link(path, "/nodes")
    found = [
        Page("A cluster", path, 'id="jobs".*href="/job', ["status", *flags], charts=3),
        Page("Its nodes", nodes, _TWO_ROWS),
    ]
    for name, source, key, shows in (
        ("node", f"{nodes}{'&' if flags else '?'}state=busy&q=-1", "id", 'data-key="holders"'),
        ("job", path, "name", 'data-key="holders"'),
        ("decision", path, "id", 'id="history"'),
    ):
        link = await site.link(source, rf"/{name}\?")
        (subject,) = parse_qs(urlsplit(link).query)[key]
        found.append(Page(f"A {name}", link, shows, ["why", subject, *flags]))
    return found


def _costs(groupings: Sequence[str], since: str) -> Iterator[Page]:
    for by in groupings:
        name, path = f"Costs of {since} by {by}", f"/costs?by={by}&since={since}"
        words = ["cost", f"--by={by}", f"--since={since}"]
        yield (page := Page(name, path, f'id="by-owner".*{_TWO_ROWS}', words, charts=1))
        if by in _OWNERS:
            yield _hasty(page._replace(name=f"{name}, idle shared", path=f"{path}&idle=shared"))
    if since != "24h":
        words = ["cost", "--by=team", f"--since={since}", "--output=csv"]
        path = f"/costs.csv?by=team&since={since}"
        yield Page(f"Costs of {since} as CSV", path, "team-1", words, in_browser=False)


def _hasty(page: Page) -> Page:
    """For a variant that differs from another only in the server's work."""
    return page._replace(command=(), in_browser=False)
