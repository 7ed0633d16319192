"""Usage and demand over the live nodes: what Ray's `LoadMetrics` gives, keyed by node id.

Unlike in Ray, nodes that share an IP stay apart, a node that reported no idle time stays at zero, a
resource whose total is zero is left out, and bundles with different selectors are grouped apart.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.model.demand import Bundle, PlacementGroup, Request
from heliostat.model.resources import UNIT, Resources, to_floats, to_shape, total
from heliostat.model.snapshot import Node
from heliostat.wire.bundles import write_selectors
from heliostat.wire.ray_state import read_snapshot
from heliostat.wire.times import duration

MOST_DELAYED = 5


def summarize(
    state: ray_pb.ClusterResourceState, heartbeat_ages_s: Mapping[bytes, float]
) -> state_pb.LoadSummary:
    """Everything but the freshness. An entry that cannot be read counts for nothing."""
    snapshot = read_snapshot(state, "", 0, faults=[])
    live: list[Node] = []
    loads, idle_s, ages_s = [], [], []
    for node, raw in zip(snapshot.nodes, state.node_states, strict=True):
        if raw.status == ray_pb.DEAD:
            continue
        live.append(node)
        idle_s.append(max(raw.idle_duration_ms, 0) / 1000)
        ages_s.append(heartbeat_ages_s[raw.node_id])
        loads.append(
            state_pb.NodeLoad(
                node_id=node.id,
                ip=node.ip,
                instance_id=raw.instance_id,
                node_type=node.node_type,
                usage=_usage([node]),
                idle_duration=duration(idle_s[-1]),
                heartbeat_age=duration(ages_s[-1]),
            )
        )
    delayed = sorted(loads, key=lambda load: -load.heartbeat_age.ToNanoseconds())
    shapes = Counter(to_shape(node.total) for node in live)
    return state_pb.LoadSummary(
        usage=_usage(live),
        nodes=loads,
        resource_demand=_grouped(snapshot.demand.requests),
        placement_group_demand=_grouped_gangs(snapshot.demand.gangs),
        requested_resources=_grouped(snapshot.demand.floor),
        node_shapes=[
            state_pb.NodeShapeCount(resources=to_floats(dict(shape)), count=count)
            for shape, count in shapes.most_common()
        ],
        capacity=_capacity(total(node.total for node in live)),
        idle_durations=_stats(idle_s),
        heartbeat_ages=_stats(ages_s),
        most_delayed_nodes=[
            state_pb.DelayedNode(node_id=load.node_id, ip=load.ip, heartbeat_age=load.heartbeat_age)
            for load in delayed[:MOST_DELAYED]
        ],
    )


def _usage(nodes: Sequence[Node]) -> dict[str, state_pb.Usage]:
    free = total(node.available for node in nodes)
    return {
        name: state_pb.Usage(used=(units - free.get(name, 0)) / UNIT, total=units / UNIT)
        for name, units in total(node.total for node in nodes).items()
    }


def _grouped(requests: Iterable[Request]) -> list[state_pb.BundleCount]:
    counts: Counter[Bundle] = Counter()
    for bundle, copies in requests:
        counts[bundle] += copies
    return [
        state_pb.BundleCount(
            resources=to_floats(dict(bundle.shape)),
            count=count,
            label_selectors=write_selectors(bundle),
        )
        for bundle, count in counts.most_common()
        if count
    ]


def _grouped_gangs(gangs: Iterable[PlacementGroup]) -> list[state_pb.PlacementGroupCount]:
    counts = Counter((gang.strategy, gang.bundles) for gang in gangs if gang.bundles)
    return [
        state_pb.PlacementGroupCount(
            strategy=ray_pb.PlacementStrategy.ValueType(strategy.value),
            bundles=_grouped(Request(bundle, 1) for bundle in bundles),
            count=count,
        )
        for (strategy, bundles), count in counts.most_common()
    ]


def _capacity(resources: Resources) -> str:
    named = ["CPU", *(name for name in ("GPU", "TPU") if name in resources)]
    return ", ".join(f"{resources.get(name, 0) // UNIT} {name}s" for name in named)


def _stats(durations_s: Sequence[float]) -> state_pb.DurationStats | None:
    if not durations_s:
        return None
    return state_pb.DurationStats(
        min=duration(min(durations_s)),
        mean=duration(sum(durations_s) / len(durations_s)),
        max=duration(max(durations_s)),
    )
