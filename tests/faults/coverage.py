"""What must happen in a set of seeds for its passing to mean anything, and what must stay rare."""

import math

from tests.faults import check_consolidation, check_rounds
from tests.faults.check_double_launch import UNDONE
from tests.faults.check_single_writer import TWO_CLAIMS
from tests.faults.check_work_safety import EVICTED, LATE_JOIN
from tests.faults.faults import FAULTS
from tests.faults.random_streams import RATES

CRASHES = [
    f"{service} killed during {occasion}"
    for service in ("state", "instances", "autoscaler")
    for occasion in ("a provider write", "a plan", "a drain", "no write")
]
PATHS = [
    "a launch reaches a maximum",
    "a purchase is needed",
    "a repeated plan is answered",
    "ApplyPlan fails: StaleError",
    "provider write is stale",
    "drain accepted",
    "drain refused",
    "infeasible work waits to the end",
    "a gang is bought",
    "a multi-host replica is bought",
    "instance QUEUED: DEMAND",
    "instance QUEUED: MINIMUM",
    "instance QUEUED: SPARE",
    "instance STARTING: ADOPTED",
    "instance RUNNING: DRAIN_FAILED",
    "instance MISSING: NODE_MISSING",
    "instance DRAIN_REQUESTED: IDLE_TIMEOUT",
    "instance DRAIN_REQUESTED: OVER_MAXIMUM",
    "instance DRAINING: DRAINED_BY_OTHERS",
    "instance STARTING: RESTARTING",
    "instance STOPPED: NODE_DEAD",
    "instance DELETING: NOT_NEEDED",
    "instance GONE: LAUNCH_FAILED",
    "instance GONE: DELETED_BY_OTHERS",
]
LEVERS = [
    "config: optimize_for changes",
    "instance QUEUED: HEADROOM",
    "instance QUEUED: FORECAST",
    "instance QUEUED: CHEAPER_NODE",
    "instance DRAINING: CONSOLIDATED",
    check_consolidation.OF_TASKS,
    check_consolidation.OF_REPLICAS,
    check_rounds.PUT_OFF,
    check_rounds.LEARNT_TIMEOUT,
    check_rounds.DEFAULT_GANG_DEADLINE,
    check_rounds.SHORTAGE_DEADLINE,
    check_rounds.HISTORY_READ,
]
RARE_PATHS = [
    "the other Heliostat takes over",
    "a cancellation is refused, since its machine has started",
    EVICTED,
    "deletion taken back",
    "instance DELETING: STALLED",
    "ApplyPlan fails: RefusedError",
    "instance QUEUED: REPLACEMENT",
    "instance REQUESTED: ADOPTED",
    "instance LOST: NODE_MISSING",
    "instance DRAIN_REQUESTED: NOT_READY",
    "instance DRAIN_REQUESTED: EVICTED",
    "instance DRAIN_REQUESTED: GANG_DEADLINE",
    "instance GONE: LAUNCH_DROPPED",
    "instance GONE: WITHDRAWN",
]
# For each 1,000 seeds: how often each thing that the checks allow may happen.
CEILINGS = {EVICTED: 60, LATE_JOIN: 2, UNDONE: 6, TWO_CLAIMS: 2}
# Fewer seeds than these may miss something by chance.
ENOUGH_SEEDS = 300
ENOUGH_FOR_RARE_PATHS = 3000


def never_happened(counts, seeds):
    expected = [*RATES, *FAULTS, *PATHS, *LEVERS] if seeds >= ENOUGH_SEEDS else []
    expected += [*CRASHES, *RARE_PATHS] if seeds >= ENOUGH_FOR_RARE_PATHS else []
    return [name for name in expected if not counts[name]]


def above_ceiling(counts, seeds):
    most = {name: math.ceil(ceiling * seeds / 1000) for name, ceiling in CEILINGS.items()}
    return [
        f"{name}: {counts[name]} times, against a ceiling of {most[name]}"
        for name in most
        if counts[name] > most[name]
    ]
