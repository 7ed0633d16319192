"""What every view of a hub says about its clusters, whatever the layout.

The names and problems in these sentences come from other people's clusters. A view must still
escape them for where they go.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from heliostat.api.autoscaler.v1.savings_pb2 import SavingStep
from heliostat.api.hub.v1 import hub_pb2
from heliostat.api.telemetry.v1.cluster_info_pb2 import ClusterInfo
from heliostat.model.reason import counted, duration
from heliostat.wire.times import seconds

UNHEALTHY = hub_pb2.CLUSTER_CONDITION_UNHEALTHY
STUCK = hub_pb2.CLUSTER_CONDITION_STUCK
SILENT = hub_pb2.CLUSTER_CONDITION_SILENT
HEALTHY = hub_pb2.CLUSTER_CONDITION_HEALTHY
ENDED = hub_pb2.CLUSTER_CONDITION_ENDED
IN_TROUBLE = (UNHEALTHY, STUCK, SILENT)
NOT_REPORTING = (SILENT, ENDED)

MEANINGS: Mapping[int, str] = {
    UNHEALTHY: "Heliostat cannot scale the cluster.",
    STUCK: "work has waited a long time, and no node is on its way.",
    SILENT: "it stopped reporting but, unlike an ended cluster, never said that it was shutting "
    "down. It may still run and cost money. The figures are from its last report.",
    ENDED: "Heliostat said that it was shutting down.",
}
ABOUT_COMMANDS = (
    "Each cluster wrote its own commands, so read them before you run them. `kubectl` must point "
    "at the Kubernetes cluster that the Ray cluster runs in."
)

# These name what they act on. Any other command acts on the cluster beside which it is run.
_WORK_FROM_ANYWHERE = ("kubectl ", "aws ", "heliostat cluster ")
# The hub takes no shorter start of a uid.
UID_CHARS = 8
_DAY_S = 86_400
# As long as the alert HeliostatClusterSilent lasts.
SILENCE_FAILS_S = 6 * 3600


def condition_name(condition: int) -> str:
    """A newer hub may have a condition that this release does not know."""
    known = hub_pb2.ClusterCondition.DESCRIPTOR.values_by_number.get(condition)
    return known.name.removeprefix("CLUSTER_CONDITION_").lower() if known else "unknown"


def full_name(info: ClusterInfo) -> str:
    """As `--cluster` takes it."""
    return f"{info.namespace}/{info.name}" if info.namespace else info.name


def owner(info: ClusterInfo) -> str:
    """For example `RayJob train`. Empty for a cluster that nothing owns."""
    return f"{info.owner_kind} {info.owner_name}".strip()


class ClusterLabels:
    """Names for the clusters of one view. Namesakes are told apart by the start of their uids."""

    def __init__(self, clusters: Iterable[ClusterInfo]) -> None:
        uids: defaultdict[str, set[str]] = defaultdict(set)
        for each in clusters:
            uids[full_name(each)].add(each.uid)
        self._starts = {name: _unique_starts(ids) for name, ids in uids.items() if len(ids) > 1}

    def __call__(self, info: ClusterInfo) -> str:
        name = full_name(info)
        return f"{name} ({self.uid(info)})" if name in self._starts else name

    def uid(self, info: ClusterInfo) -> str:
        """Enough of it for `--cluster`."""
        return self._starts.get(full_name(info), {}).get(info.uid, info.uid[:UID_CHARS])


def _unique_starts(uids: Iterable[str]) -> dict[str, str]:
    ordered = sorted(uids)
    starts = {}
    for before, uid, after in zip(["", *ordered], ordered, [*ordered[1:], ""], strict=False):
        shared = max(len(os.path.commonprefix([uid, x])) for x in (before, after))  # noqa: RUF071
        starts[uid] = uid[: max(shared + 1, UID_CHARS)]
    return starts


def span(length_s: float) -> str:
    """A length of time, which may be months."""
    length_s = max(round(length_s), 0)
    return duration(length_s) if length_s < 2 * _DAY_S else f"{length_s // _DAY_S:,} days"


def money(amount: float, *, estimated: bool = False) -> str:
    return f"{'*' if estimated else ''}{amount:,.2f}"


def counts_of(listing: hub_pb2.ListHubClustersResponse) -> dict[int, int]:
    """The conditions that some cluster is in, the worst first."""
    return dict(sorted((each.condition, each.clusters) for each in listing.counts if each.clusters))


def census(listing: hub_pb2.ListHubClustersResponse) -> str:
    """For example `12 clusters: 1 stuck, 9 healthy, 2 ended`."""
    counts = counts_of(listing)
    parts = ", ".join(f"{count:,} {condition_name(each)}" for each, count in counts.items())
    return f"{counted(sum(counts.values()), 'cluster')}: {parts}" if counts else "No clusters"


def spending(listing: hub_pb2.ListHubClustersResponse) -> str:
    """Empty if no cluster is reporting."""
    cost = listing.cost
    if not (reporting := sum(n for c, n in counts_of(listing).items() if c not in NOT_REPORTING)):
        return ""
    who = "The one that reports costs" if reporting == 1 else f"The {reporting:,} that report cost"
    idle = f"{cost.idle_share:.0%} ({cost.idle_per_hour:,.2f}) is idle"
    estimated = f"; *{cost.estimated_per_hour:,.2f} estimated" if cost.estimated_per_hour else ""
    return f"{who} {cost.per_hour:,.2f} an hour, of which {idle}{estimated}."


def trouble(cluster: hub_pb2.HubCluster, now_s: float) -> str:
    """What is wrong and for how long. Empty if nothing is."""
    if cluster.condition == SILENT:
        return f"Last report {span(now_s - seconds(cluster.last_report_time))} ago."
    if cluster.condition not in IN_TROUBLE:
        return ""
    return f"{state(cluster, now_s).capitalize()}: {cluster.problem}"


def state(cluster: hub_pb2.HubCluster, now_s: float) -> str:
    """The condition and its age, such as `ended 3 days ago` or `stuck for 20 min`."""
    name = condition_name(cluster.condition)
    if cluster.condition in NOT_REPORTING:
        age = span(now_s - seconds(cluster.last_report_time))
        return f"ended {age} ago" if cluster.condition == ENDED else f"silent for {age}"
    if cluster.condition in IN_TROUBLE:
        return f"{name} for {span(now_s - seconds(cluster.condition_time))}"
    return name


def fails(cluster: hub_pb2.HubCluster) -> bool:
    """Whether `heliostat status` would fail there: it is unhealthy, or it does not answer."""
    return cluster.condition in (UNHEALTHY, SILENT)


def needs_attention(cluster: hub_pb2.HubCluster, now_s: float) -> bool:
    """It fails, and has not been silent for so long that it is unlikely to return."""
    silent_s = now_s - seconds(cluster.last_report_time)
    return fails(cluster) and (cluster.condition != SILENT or silent_s < SILENCE_FAILS_S)


def nothing_matches(namespace: str, cluster: str) -> str:
    where = f" in the namespace {namespace!r}" if namespace else ""
    if cluster:
        return f"the hub knows no cluster, RayJob or RayService {cluster!r}{where}"
    return f"the hub knows no cluster{where}"


def steps_from_outside(found: hub_pb2.HubSaving) -> Iterator[SavingStep]:
    """A saving's steps, for a reader who is not in its cluster.

    A cluster that no longer reports gets no commands, which could hit a new one of the same name.
    """
    for step in found.saving.steps:
        if not step.command:
            yield step
        elif found.condition in NOT_REPORTING:
            continue
        elif step.command.startswith(_WORK_FROM_ANYWHERE):
            yield step
        else:
            text, name = step.text.removesuffix(":"), full_name(found.cluster)
            where = "" if text.endswith("on the head node") else ". Run this beside the Heliostat"
            yield SavingStep(
                text=f"{text}{where} of {name}:", command=step.command, config=step.config
            )


def budget_outlook(budget: hub_pb2.Budget) -> str:
    estimated = bool(budget.estimated_spent)
    if budget.spent > budget.budget:
        return f"over by {money(budget.spent - budget.budget, estimated=estimated)}"
    if budget.forecast > budget.budget:
        return f"heading {money(budget.forecast - budget.budget, estimated=estimated)} over"
    return "within budget"


def budget_notes(budgets: hub_pb2.ListBudgetsResponse) -> Iterator[str]:
    yield "Spent is for the whole team in this UTC month, with its share of idle cost."
    if basis_s := seconds(budgets.forecast_basis):
        yield f"The forecast continues the spending of the last {span(basis_s)}."
