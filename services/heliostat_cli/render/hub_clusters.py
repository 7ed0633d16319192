"""`heliostat status` against a hub, for people: all clusters, or one."""

import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.text import Text

from heliostat.api.hub.v1 import hub_pb2
from heliostat.api.hub.v1.hub_pb2 import HubCluster
from heliostat.model.reason import counted
from heliostat.wire import hub_words as words
from heliostat.wire.hub_words import ENDED, IN_TROUBLE, NOT_REPORTING, SILENT, ClusterLabels
from heliostat.wire.times import seconds
from heliostat_cli.render.columns import Columns, natural_widths, total_width
from heliostat_cli.render.plan import notices, verdict_sections
from heliostat_cli.render.reports import line
from heliostat_cli.render.screen import Screen, ScreenSection
from heliostat_cli.render.status import Reported, status_sections, trouble_sections, verdict_section

# For each condition, on a terminal.
ROWS_SHOWN = 10
OTHER_MATCHES_SHOWN = 5
_PROBLEM_LINES = 3
_INDENT = 2
_STYLES: dict[int, str] = {
    words.UNHEALTHY: "bold red",
    words.STUCK: "bold yellow",
    SILENT: "bold magenta",
    words.HEALTHY: "bold green",
}


@dataclass(frozen=True)
class ClustersView:
    listing: hub_pb2.ListHubClustersResponse
    most: int | None
    """The rows of each condition. With None, nothing is cut."""
    with_ended: bool = False
    only_troubles: bool = False

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        listing, now_s = self.listing, time.time()
        counts = words.counts_of(listing)
        yield line((f"{words.census(listing)}.", "bold"))
        if spending := words.spending(listing):
            yield line(spending)
        yield from notices([], listing.warnings)
        if not counts:
            yield line("A cluster reports here once its Heliostat has --hub or HELIOSTAT_HUB.")
        elif self.only_troubles and not any(each in IN_TROUBLE for each in counts):
            yield line("No cluster is unhealthy, stuck or silent.")
        listed = {
            condition: [each for each in listing.clusters if each.condition == condition]
            for condition in counts
            if condition in IN_TROUBLE or not self.only_troubles
        }
        shown = {condition: clusters[: self.most] for condition, clusters in listed.items()}
        labels = ClusterLabels(each.info for each in listing.clusters)
        running = [each for key in shown if key != ENDED for each in shown[key]]
        running_table = _Table(running, labels, now_s, options.max_width)
        for condition, clusters in shown.items():
            if not clusters:
                continue
            table = running_table
            if condition == ENDED:
                table = _Table(clusters, labels, now_s, options.max_width)
            yield ""
            # Not all of the ended ones were asked for.
            total = counts[condition] if self.with_ended else len(listed[condition])
            yield _title(condition, total)
            yield from table.columns.heading()
            for each in clusters:
                yield from table.row(each)
                yield from self._remark(each, now_s, console, options.max_width)
            if more := total - len(clusters):
                yield line((f"... and {more:,} more; --all shows them.", "dim"))
        yield from self._unlisted({c: counts[c] - len(listed[c]) for c in listed})

    def _remark(
        self, cluster: HubCluster, now_s: float, console: Console, width: int
    ) -> Iterator[RenderableType]:
        text = words.trouble(cluster, now_s)
        if not text and cluster.hold and cluster.condition != ENDED:
            text = f"Note: {cluster.hold}"
        if text:
            width = max(width - _INDENT, 4)
            pieces = list(line(text).wrap(console, width, overflow="fold"))
            if self.most is not None and pieces[_PROBLEM_LINES:]:
                pieces = pieces[:_PROBLEM_LINES]
                pieces[-1].truncate(width - 3, overflow="crop")
                pieces[-1].append("...")
            for piece in pieces:
                piece.rstrip()
                piece.pad_left(_INDENT)
                yield piece

    def _unlisted(self, unlisted: dict[int, int]) -> Iterator[RenderableType]:
        parts = []
        if (ended := unlisted.get(ENDED, 0)) > 0:
            parts.append(f"{ended:,} ended")
        if (silent := unlisted.get(SILENT, 0)) > 0:
            parts.append(f"{silent:,} silent for over a week")
        if parts and not self.with_ended:
            yield ""
            hint = "`heliostat status --all-clusters --ended`" if self.only_troubles else "--ended"
            yield line((f"Not shown: {', '.join(parts)}. {hint} shows them.", "dim"))


def _title(condition: int, count: int) -> Text:
    name = f"{words.condition_name(condition).capitalize()} ({count:,})"
    meaning = words.MEANINGS.get(condition)
    return line((name, _STYLES.get(condition, "bold")), f": {meaning}" if meaning else "")


class _Table:
    """Of ended clusters, or of others."""

    def __init__(
        self, clusters: Sequence[HubCluster], labels: ClusterLabels, now_s: float, width: int
    ) -> None:
        self._labels, self._now_s, self._owner_names = labels, now_s, True
        is_ended = any(each.condition == ENDED for each in clusters)
        figures = (">Ended", ">Total cost") if is_ended else (">Nodes", ">Waiting", ">Cost/h")
        headings = ["Cluster", "Owner", "Team", *figures]
        rows = list(map(self._cells, clusters))
        if total_width(natural_widths(headings, rows)) > width:
            # KubeRay begins a cluster's name with its owner's, so little is lost.
            self._owner_names = False
            rows = list(map(self._cells, clusters))
        self.columns = Columns.fitting(headings, rows, width)

    def row(self, cluster: HubCluster) -> RenderResult:
        return self.columns.row(self._cells(cluster))

    def _cells(self, cluster: HubCluster) -> list[str]:
        info = cluster.info
        is_implied = not self._owner_names and info.name.startswith(info.owner_name)
        owner = info.owner_kind if is_implied else words.owner(info)
        names = [self._labels(info), owner or "-", info.team or "-"]
        if cluster.condition == ENDED:
            age = words.span(self._now_s - seconds(cluster.last_report_time))
            return [*names, f"{age} ago", _total(cluster)]
        cost = words.money(cluster.cost.per_hour, estimated=bool(cluster.cost.estimated_per_hour))
        known = cost if cluster.HasField("cost") else "-"
        return [
            *names,
            f"{cluster.nodes:,}",
            f"{cluster.pending:,}" if cluster.pending else "-",
            known,
        ]


def cluster_view(
    answer: hub_pb2.GetHubClusterResponse,
    others: Sequence[HubCluster],
    height: int | None,
) -> RenderableType:
    """One cluster's last status, in the layout of its own `heliostat status`."""
    sections = [ScreenSection(list(_about(answer)), gap=False, can_be_cut=False)]
    if answer.HasField("status"):
        sections += status_sections(answer.status, height is None, _reported(answer))
    return Group(Screen(sections, height, "--all shows them."), *_others(answer, others))


def cluster_why_view(
    answer: hub_pb2.GetHubClusterResponse, others: Sequence[HubCluster]
) -> RenderableType:
    """What a cluster's last status says of the work that waits and the nodes that go."""
    sections = [ScreenSection(list(_about(answer)), gap=False)]
    if answer.HasField("status"):
        reported = _reported(answer)
        sections.append(verdict_section(answer.status, reported))
        sections += trouble_sections(answer.status, is_whole=True, now_s=reported.time_s)
    flag = f"--cluster {shlex.quote(words.full_name(answer.cluster.info))}"
    hint = (
        f"`heliostat why {flag} --since 1h` lists its events, and `heliostat why NAME {flag}` "
        "explains a job or a node."
    )
    return Group(
        Screen(sections, None),
        *verdict_sections(answer.status.plan),
        *_others(answer, others),
        "",
        line((hint, "dim")),
    )


def _total(cluster: HubCluster) -> str:
    return words.money(cluster.total_cost, estimated=cluster.estimated)


def _reported(answer: hub_pb2.GetHubClusterResponse) -> Reported:
    cluster = answer.cluster
    return Reported(seconds(cluster.last_report_time), cluster.condition in NOT_REPORTING)


def _about(answer: hub_pb2.GetHubClusterResponse) -> Iterator[Text]:
    cluster, info, now_s = answer.cluster, answer.cluster.info, time.time()
    facts = [
        words.owner(info),
        info.team and f"team {info.team}",
        f"uid {info.uid[: words.UID_CHARS]}",
    ]
    yield line((words.full_name(info), "bold"), f" ({', '.join(filter(None, facts))})")
    state = words.state(cluster, now_s).capitalize(), _STYLES.get(cluster.condition, "bold")
    spent = f"It has cost {_total(cluster)} in all."
    if cluster.condition == SILENT:
        yield line(state, f": {words.MEANINGS[SILENT]} {spent}")
    elif cluster.condition == ENDED:
        yield line(state, f". It cost {_total(cluster)} in all.")
    else:
        age = words.span(now_s - seconds(cluster.last_report_time))
        yield line(state, f", as reported {age} ago. {spent}")
    if not answer.HasField("status"):
        is_old = cluster.condition in NOT_REPORTING
        yield line("The hub has only its costs." if is_old else "It has yet to report a status.")
    yield line("")


def _others(
    answer: hub_pb2.GetHubClusterResponse, others: Sequence[HubCluster]
) -> Iterator[RenderableType]:
    if not answer.other_matches:
        return
    verb = "matches" if answer.other_matches == 1 else "match"
    yield ""
    yield line(f"{counted(answer.other_matches, 'other cluster')} {verb}. --cluster UID picks one:")
    labels = ClusterLabels(each.info for each in (answer.cluster, *others))
    for each in others:
        what = f"{words.full_name(each.info)}, {words.state(each, time.time())}"
        yield Padding(
            line((labels.uid(each.info), "cyan"), f"  {what}"), (0, 0, 0, _INDENT), expand=False
        )
    if (more := answer.other_matches - len(others)) > 0:
        yield line((f"  ... and {more:,} more; add --all-clusters to list them.", "dim"))
