"""What each kept file holds. A released file never changes, and nor does what it means."""

from dataclasses import replace

from heliostat.api.telemetry.v1.models_pb2 import Model
from heliostat.api.telemetry.v1.telemetry_pb2 import Event
from heliostat.api.telemetry.v1.timeline_pb2 import TimelinePoint
from heliostat.cost.accounts import Account, Activity, Amount
from heliostat.cost.owners import Charge, OwnerAccount
from heliostat.model.demand import Bundle, LabelRule
from heliostat.model.fleet import (
    Backoff,
    Drain,
    Fleet,
    Instance,
    InstanceState,
    InstanceTable,
    UndersizedType,
)
from heliostat.model.learnt import LearntType, NodeSample
from heliostat.model.provider import WaitReason
from heliostat.model.reason import Reason
from heliostat.model.write_status import Pause
from heliostat.planner.history.forecast import Rise
from heliostat.planner.history.gaps import Gap, Gaps, Peak
from heliostat.planner.history.headroom import Need
from heliostat.planner.history.node_type import Spending, TypeHistory
from heliostat.shadow import compare, costs, launches, removals
from heliostat.shadow.values import ShadowFinding
from heliostat_instances.clusters.backend import ClusterChange, OperationKind, Ref
from heliostat_instances.clusters.operations import Operation
from heliostat_instances.providers.process.local_cluster.record import ClusterPhase, Head, Record
from heliostat_instances.providers.ray_plugin.pending_launches import PendingLaunch
from heliostat_instances.providers.vertex.pending_resize import Resize
from heliostat_sim.recording.records import BundleRecord, GangRecord, LoadRecord, NodeRecord, Sample

DAY_S = 86_400
NOW = 20_000.0 * DAY_S
TRACEPARENT = f"00-{'1a' * 16}-{'2b' * 8}-01"
VERTEX_CLUSTER = "projects/example/locations/us-central1/persistentResources/train"


def _instance(name, node_type, state, code, **fields):
    reason = Reason(code, f"why {name} is {state.lower()}")
    return Instance(name, node_type, InstanceState[state], reason, NOW - 600, NOW - 5.25, **fields)


def _joined(number, state, code, node_type="cpu", **fields):
    node = {"node_id": f"{number:056x}", "ip": f"192.0.2.{number}"}
    times = {"allocate_time_s": NOW - 590, "join_time_s": NOW - 500.5}
    return _instance(f"i-{number}", node_type, state, code, **node, **times, **fields)


_INSTANCES = (
    _instance("launch-1", "gpu", "QUEUED", "DEMAND", decision_id="d-2", traceparent=TRACEPARENT),
    _instance("launch-2", "gpu", "REQUESTED", "ACCEPTED", decision_id="d-2"),
    _instance(
        "pod-1",
        "größe",
        "STARTING",
        "ALLOCATED",
        allocate_time_s=NOW - 590,
        waiting_for_host=True,
        provider_detail="0/3 nodes are available",
        hindrance=WaitReason.UNSCHEDULABLE,
        hindrance_time_s=NOW - 580,
        resources={"CPU": 5_000, "memory": 2**34 * 10_000},
        labels={"disk": "ssd"},
    ),
    _joined(1, "RUNNING", "ADOPTED", "head", is_head=True),
    _joined(2, "RUNNING", "JOINED", "tpu", replica_id="slice-0", surplus_time_s=NOW - 30),
    _joined(3, "MISSING", "NODE_MISSING", keep_until_s=NOW + 25),
    _joined(4, "LOST", "NODE_MISSING"),
    _joined(5, "DRAIN_REQUESTED", "IDLE_TIMEOUT", decision_id="d-1"),
    _joined(6, "DRAINING", "OVER_MAXIMUM", drain=Drain.GRACEFUL),
    _joined(7, "DRAINING", "EVICTED", drain=Drain.EVICT),
    _joined(8, "STOPPED", "NODE_DEAD"),
    _joined(9, "DELETING", "IDLE_TIMEOUT"),
)
JOURNAL = {
    "fleet": Fleet(
        InstanceTable(_INSTANCES),
        {
            "gpu": Backoff("gpu", 3, 2, "quota exceeded", NOW - 20, NOW - 10, NOW + 10),
            "tpu": Backoff("tpu", 1, 4, "no capacity", NOW - 900, NOW - 300, NOW + 300, True),
        },
        {"cpu": UndersizedType("cpu", {"CPU": 80_000}, {"CPU": 75_000}, 2, NOW - 60, NOW + 540)},
    ),
    "plans": [("d-1", bytes(range(32))), ("d-2", bytes(range(32, 64)))],
    "pause": Pause("upgrading the GPU driver", NOW - 1, NOW + 7200),
    "runs": ["run-2", "run-1"],
    "ray_cluster_id": "",
}
JOURNAL_4 = JOURNAL | {"ray_cluster_id": "c1" * 28}
_SAMPLE = NodeSample({"memory": 44 * 2**30 * 10_000, "accelerator_type:L4": 10_000}, {"tier": "ü"})
_LEARNT = {"gpu": LearntType("gpu", "0123456789abcdef", NOW - 500, (_SAMPLE, NodeSample({}, {})))}
JOURNAL_5 = JOURNAL_4 | {"fleet": replace(JOURNAL["fleet"], learnt=_LEARNT)}


def _event(number, kind, code, **fields):
    return Event(
        id=f"e-{number}",
        time={"seconds": int(NOW) - 100 + number, "nanos": 250_000_000},
        kind=f"EVENT_KIND_{kind}",
        reason={"code": code, "message": f"the sentence of event {number}"},
        **fields,
    )


TIMELINE = [
    TimelinePoint(start_time={"seconds": int(NOW) - 3 * DAY_S}, busy_nodes=2.5, pending=7, unmet=3),
    TimelinePoint(
        start_time={"seconds": int(NOW) - 3600},
        idle_nodes=1,
        starting_nodes=4,
        cost_per_hour=1.5,
        idle_per_hour=0.25,
        estimated=True,
    ),
]
HISTORY = [
    _event(1, "CONFIG", "CONFIG_LOADED"),
    _event(
        2, "LAUNCH", "DEMAND", decision_id="d-1", node_type="gpu", count=2, traceparent=TRACEPARENT
    ),
    _event(
        3,
        "INSTANCE",
        "JOINED",
        decision_id="d-1",
        node_type="gpu",
        instance_id="i-1",
        from_state="INSTANCE_STATE_STARTING",
        to_state="INSTANCE_STATE_RUNNING",
    ),
    _event(4, "UNMET", "NO_TYPE_FITS", count=10**12),
    _event(5, "REMOVAL", "IDLE_TIMEOUT", decision_id="d-2", node_type="größe", instance_id="i-2"),
    _event(6, "GAP", "EVENTS_DROPPED", count=7),
    _event(7, "STANDING", "PAUSED"),
    _event(8, "SHADOW", "WOULD_KEEP", node_type="cpu", instance_id="i-3", count=1),
]

# By their ages, these are kept in steps of a day, an hour and a minute. Between them are gaps.
_COSTS = {
    (NOW - 100 * DAY_S, NOW - 100 * DAY_S + 60): {
        Account("cpu", Activity.BUSY, False): Amount(120, 0.5)
    },
    (NOW - 10 * DAY_S, NOW - 10 * DAY_S + 60): {
        Account("größe", Activity.STARTING, True): Amount(30, 0.125)
    },
    (NOW - 120, NOW): {
        Account("head", Activity.HEAD, True): Amount(120, 0.25),
        Account("gpu", Activity.IDLE_TIMEOUT, False): Amount(240, 8),
    },
}
LEDGER = {stretch: (amounts, {}) for stretch, amounts in _COSTS.items()}
_CHARGES = (
    {
        OwnerAccount("cpu", Activity.BUSY, False, "02000000", "ab12cd34", "größe"): Charge(
            60, 0.25, 0.125, 240, 0, 15, 0.0625
        ),
        OwnerAccount("cpu", Activity.BUSY, False): Charge(30, 0.125, 0, 120),
    },
    {},
    {OwnerAccount("head", Activity.HEAD, True, "serve-1", app="chat"): Charge(60, 0.125, 0, 1, 2)},
)
LEDGER_2 = {
    stretch: (amounts, charges)
    for (stretch, amounts), charges in zip(_COSTS.items(), _CHARGES, strict=True)
}

_CHAT = {"application": "chat", "deployment": "LLMServer:large", "model_id": "large"}
_SEEN = {
    "bundles": [{"resources": {"GPU": 1, "CPU": 0.5}, "count": 4}],
    "strategy": "BUNDLE_STRATEGY_STRICT_PACK",
    "gpu_type": "A100",
}
# Each is what was reported, and what Ray's dashboard showed.
MODELS = [
    (
        Model(
            **_CHAT,
            **_SEEN,
            architecture="LlamaForCausalLM",
            autoscaling={"min_replicas": 1, "max_replicas": 4, "initial_replicas": 2},
            json_mode=False,
            uses_lora=True,
            lora_adapters=3,
            tensor_parallel=2,
            pipeline_parallel=2,
            gang_size=1,
        ),
        Model(**_CHAT, **_SEEN, fixed_replicas=2),
    ),
    (Model(application="batch", deployment="embed", fixed_replicas=1, gpus_per_replica=0.5), None),
    (None, Model(application="code", deployment="LLMServer:small", fixed_replicas=3)),
]

_ON_SSD = (("disk", ("nvme", "ssd"), False),)
RECORDING = [
    Sample(
        NOW,
        first=True,
        bundles=[BundleRecord({"CPU": 10_000}), BundleRecord({"GPU": 5_000}, (_ON_SSD, ()))],
        joined=[NodeRecord("a1", "head", True)],
        requests=((0, 12), (1, 1)),
        gangs=[GangRecord("g-1", 3, (1, 1), ("rack", 2, _ON_SSD))],
        floor=((0, 4),),
    ),
    Sample(
        NOW + 30.5,
        joined=[NodeRecord("b2", "gpu", False)],
        loads=[LoadRecord(1, {"CPU": 40_000}, True, (("g-1", 0, 1),))],
        requests=(),
        gangs_left=["g-1"],
    ),
    Sample(NOW + 60),
    Sample(NOW + 90, left=[1], floor=()),
]

_TRAIN = Ref("vertex", "example", "us-central1", "train")
# By request id.
OPERATIONS = {
    "r-1": Operation(
        "o-1",
        ClusterChange(
            OperationKind.CREATE, Ref("process", "", "", "demo"), {"config": "{}"}, ("a warning",)
        ),
        "digest-1",
        NOW - 900,
        NOW + 900,
        handle="",
        done=True,
    ),
    "r-2": Operation(
        "o-2",
        ClusterChange(OperationKind.UPDATE, _TRAIN, {"name": VERTEX_CLUSTER}, changes={"gpu": 4}),
        "digest-2",
        NOW - 600,
        NOW + 1200,
        handle=f"{VERTEX_CLUSTER}/operations/17",
        progress="adding replicas",
        done=True,
        error_code="RESOURCE_EXHAUSTED",
        error_message="quota exceeded",
    ),
    "r-3": Operation(
        "o-3", ClusterChange(OperationKind.DELETE, _TRAIN), "digest-3", NOW, NOW + 1800
    ),
}

RECORD = Record(
    create_time_s=NOW,
    name_in_file="größe",
    head=Head("head", {"CPU": 0.5}, {"disk": "ssd"}),
    phase=ClusterPhase.RUNNING,
    detail="Heliostat exited with code 1",
    gcs_address="127.0.0.1:6379",
    heliostat_address="127.0.0.1:7460",
)

LAUNCHES = (
    "revision-7",
    {"l-1": PendingLaunch("gpu", 3, ["i-1", "i-2"]), "l-2": PendingLaunch("cpu", 1)},
)

RESIZE = Resize(
    VERTEX_CLUSTER, {"cpu": 0, "gpu": 4}, f"{VERTEX_CLUSTER}/operations/17", "no stock", ["i-1"]
)

SCALING_HISTORY = {
    "größe": TypeHistory(
        boots_s=(61.5, 140.0),
        bundles=(Bundle((("GPU", 5_000),), ((LabelRule("zone", ("a", "b"), True),), ())),),
        gaps=Gaps(2, NOW, (Peak(5, NOW - 30),), (Gap(3, 1.5, NOW - 400, 90.25, 61.5),)),
        rises=(Rise(NOW - 400, 1, 5),),
        needs=(Need(NOW - 400, 5), Need(NOW - 30, 2)),
        spending=Spending(NOW - 30, 5, 1, 1800.5, 240.0),
    ),
    "cpu": TypeHistory(),
}

SHADOW_COMPARISON = compare.Comparison(
    compare.Totals(3600.5, 7, 1, compare.Mean(6.25, 2), compare.Mean(-1.5, 1), 12.75, 9.5),
    (
        ShadowFinding(
            NOW - 90, Reason("WOULD_REMOVE", "größe is idle"), {"größe": -1}, {}, -2.5, 3.0, "i-1"
        ),
    ),
    buying=launches.LaunchPairs(
        {"cpu": launches.Wish(2, "for 8 CPU", NOW - 60, NOW, told=True)},
        launches.LaunchPair(NOW - 5, NOW - 1, {"gpu": 1}, {"cpu": 1}, "for 1 CPU", 2.5),
    ),
    intents={"i-1": removals.Intent("idle", NOW - 90, told=True)},
    shares=costs.Shares({"gpu": (NOW - 5,)}, {"i-2": NOW - 400.25}, {NOW - 400.25: 0.25}),
    start_time_s=NOW - 4000,
)
