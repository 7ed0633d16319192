"""Time each page of `heliostat ui`, on a hub with 1,000 clusters and on a cluster of 10,000 nodes.

The site, the hub and the Heliostat are real, each in its own process. The hub has the history of
`benchmarks.hub.history`. While the pages are timed, each running cluster reports every 30 s over
TLS, and an operator and Prometheus read the hub. The one cluster whose pages are opened has three
hours of timeline and decisions. The large cluster is that of `benchmarks.scale`, with a simulated
GCS and provider, 50 jobs, an actor on each node and a day of costs. It has no LLM deployments and
may have no savings, so those two pages can be empty.

"HTML" is the time from the request to the last byte. The other two are in Chromium, by its clock,
from the start of the navigation until the charts are drawn: once with an empty cache, and then the
median of the later visits. The peer is the whole run of the command that answers the same question,
with the start of Python. Variants of a page are timed only to their HTML.

The run fails if a page or a part of one shows an error, or if it lacks its data or a chart.
"""

import argparse
import asyncio
import resource
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from playwright.async_api import Browser

from benchmarks import report
from benchmarks.rig import command
from benchmarks.scale.stage import percentile
from benchmarks.web import pages
from benchmarks.web.fleet import reporting_hub
from benchmarks.web.large_cluster import scaling
from benchmarks.web.site import Page, Site, chromium, running_site
from heliostat.errors import HeliostatError

MAX_PAGE_S = 1.0
_HEADER = ["HTML, median", "HTML, worst", "Drawn, first visit", "Drawn, later", "Command"]


@dataclass
class Times:
    page: str
    html_s: list[float]
    visits_s: list[float]
    command_s: list[float]

    def cells(self) -> list[str]:
        columns = self.html_s, [max(self.html_s)], self.visits_s[:1], self.visits_s[1:]
        columns_s = (*columns, self.command_s)
        return [self.page, *(f"{statistics.median(x):.2f} s" if x else "-" for x in columns_s)]


async def timed(site: Site, browser: Browser, every: Sequence[Page], runs: int) -> list[Times]:
    found, fewer = [], (runs + 1) // 2
    for page in every:
        html_s = [await site.html_s(page) for _ in range(runs)]
        visits_s = await site.visits_s(browser, page, 1 + fewer) if page.in_browser else []
        command_s = [await site.command_s(page) for _ in range(fewer if page.command else 0)]
        found.append(Times(page.name, html_s, visits_s, command_s))
        command.progress("  ".join(found[-1].cells()))
    return found


def judge(subject: str, every: Sequence[Times]) -> list[report.Verdict]:
    """Of the slowest page, and of any other that misses."""
    verdicts = []
    for measure, by_page in (
        ("the median time to its HTML", {x.page: x.html_s for x in every}),
        ("the median of its later visits", {x.page: x.visits_s[1:] for x in every}),
    ):
        medians = [(statistics.median(each), page) for page, each in by_page.items() if each]
        verdicts += [
            report.Verdict(f"{subject}: {page}", measure, median_s, MAX_PAGE_S, " s")
            for rank, (median_s, page) in enumerate(sorted(medians, reverse=True))
            if not rank or median_s > MAX_PAGE_S
        ]
    return verdicts


async def measure(options: argparse.Namespace, folder: Path) -> None:
    setting, found, notes = report.setting(), {}, []
    async with chromium() as browser:
        if live := options.clusters:
            hub = reporting_hub(folder, live, options.ended, options.days)
            async with hub as (server, uid, reports):
                with running_site(server, folder) as site:
                    every = await pages.of_hub(site, uid, options.days)
                    found[f"{live:,} clusters"] = await timed(site, browser, every, options.runs)
            median, p99 = (1000 * percentile(reports.latencies_s, x) for x in (0.5, 0.99))
            notes.append(
                f"The hub also had {options.ended:,} ended clusters. Meanwhile a report took "
                f"{median:.0f} ms (p99 {p99:.0f} ms), and {reports.failures} attempts failed."
            )
        if nodes := options.nodes:
            async with scaling(nodes) as server:
                with running_site(server, folder) as site:
                    every = await pages.of_heliostat(site)
                    found[f"{nodes:,} nodes"] = await timed(site, browser, every, options.runs)
        notes.append(f"Chromium {browser.version}, {setting}")
    tables = [report.table([name, *_HEADER], map(Times.cells, x)) for name, x in found.items()]
    verdicts = [verdict for each in found.items() for verdict in judge(*each)]
    print("\n\n".join([*tables, " ".join(notes), report.verdict_list(verdicts)]))
    document = {
        "setting": setting,
        "pages": {name: list(map(asdict, each)) for name, each in found.items()},
        "verdicts": [verdict.as_json() for verdict in verdicts],
    }
    command.write_json(options.json, document)


def run(options: argparse.Namespace) -> None:
    # Each cluster has a connection.
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    with tempfile.TemporaryDirectory() as folder:
        try:
            asyncio.run(measure(options, Path(folder)))
        except* HeliostatError as errors:
            raise errors.exceptions[0] from None


def main() -> None:
    parser = command.parser_for("web", __doc__, ())
    for flag, kind, default, what in (
        ("--clusters", int, 1000, "clusters that report to the hub; 0 leaves the hub out"),
        ("--ended", command.positive, 5000, "clusters that have ended"),
        ("--days", command.positive, 30, "days of costs on the hub"),
        ("--nodes", int, 10_000, "nodes of the large cluster; 0 leaves it out"),
        ("--runs", command.positive, 5, "requests for each page, and half as many of the rest"),
    ):
        text = f"{what} (default: %(default)s)"
        parser.add_argument(flag, type=kind, default=default, metavar="N", help=text)
    options = parser.parse_args()
    if min(options.clusters, options.nodes) < 0:
        parser.error("--clusters and --nodes must not be negative")
    command.run(lambda: run(options))


if __name__ == "__main__":
    main()
