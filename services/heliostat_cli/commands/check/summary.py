"""What `check` tells people of several clusters: a few lines for each."""

from collections import Counter
from collections.abc import Iterator

from rich.console import RenderableType
from rich.padding import Padding

from heliostat.config.diagnostics import Config, Severity
from heliostat.model.reason import counted
from heliostat_cli.commands.check.clusters import Clusters, Unreadable
from heliostat_cli.commands.check.details import HEADINGS, gravest_first, limit, title
from heliostat_cli.render.reports import line

MAX_FINDINGS = 5


def summary_view(clusters: Clusters) -> Iterator[RenderableType]:
    """The worst come last, where a long report leaves the reader."""
    ranked = sorted(clusters.found, key=_rank)
    for each in ranked:
        yield from _unreadable(each) if isinstance(each, Unreadable) else _cluster(each)
    if ranked:
        yield ""
        yield line(_totals(clusters))
        hint = "For all about one cluster, with its notes, add --name NAMESPACE/NAME."
        yield line((hint, "dim"))
    else:
        yield line(f"The list in {clusters.source} holds no cluster.")
    if jobs := clusters.visiting_jobs:
        yield line(f"Passed over: {counted(jobs, 'RayJob')} with a clusterSelector and no cluster.")


def _rank(cluster: Config | Unreadable) -> int:
    if isinstance(cluster, Unreadable):
        return 3
    return bool(cluster.warnings) if cluster.sound else 2


def _cluster(config: Config) -> Iterator[RenderableType]:
    spec = config.spec
    groups = len({*spec.node_types, *spec.set_aside} - {spec.head_node_type})
    size = f"; {counted(groups, 'worker group')}, maximum workers {limit(spec.max_workers)}"
    verdict = ("sound", "green") if config.sound else ("not sound", "red")
    yield line((f"{title(config.kind, config.namespace, spec.name)}: ", "bold"), verdict, size)
    findings = [each for each in gravest_first(config) if each.severity is not Severity.INFO]
    for each in findings[:MAX_FINDINGS]:
        # The cluster's name says more than its place in the list, and the file is always the same.
        field = each.field.partition("].")[2] if each.field.startswith("items[") else each.field
        place = f"line {each.line}, {field}: " if each.place and each.line else ""
        yield _indented(line(HEADINGS[each.severity], place, each.message))
    if more := len(findings[MAX_FINDINGS:]):
        yield _indented(line((f"... and {more:,} more", "dim")))


def _unreadable(cluster: Unreadable) -> Iterator[RenderableType]:
    what = title(cluster.kind, cluster.namespace, cluster.name) if cluster.kind else "An object"
    yield line((f"{what}: ", "bold"), ("cannot be read", "red"))
    yield _indented(line(HEADINGS[Severity.ERROR], str(cluster.error)))


def _totals(clusters: Clusters) -> str:
    counts = Counter(map(_rank, clusters.found))
    words = ("sound", "sound with warnings", "not sound", "unreadable")
    parts = ", ".join(f"{counts[n]:,} {word}" for n, word in enumerate(words) if counts[n])
    return f"{counted(len(clusters.found), 'cluster')}: {parts}."


def _indented(text: RenderableType) -> RenderableType:
    return Padding(text, (0, 0, 0, 2), expand=False)
