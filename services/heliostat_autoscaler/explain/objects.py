"""Says what is known of the objects that keep a node on which nothing runs.

The GCS tells only how full the node's object store is. Each object's owner is known to the workers
alone. An object dies with its owner, so it must belong to a job that still has a process.
"""

from heliostat.api.autoscaler.v1.explanation_pb2 import HeldObjects
from heliostat.model.holders import HolderKind, HolderList
from heliostat.model.resources import OBJECT_STORE, UNIT
from heliostat.planner.explain.holders import age, byte_size, hourly, short
from heliostat.wire.holders import write_job
from heliostat.wire.times import timestamp
from heliostat_autoscaler.explain.holder_costs import PricedNode

MAX_OWNERS = 100
MAX_NAMED = 5
COMMAND = "ray memory --sort-by OBJECT_SIZE"


def held_objects(
    on: PricedNode, since_s: float | None, everything: HolderList | None, now_s: float
) -> HeldObjects:
    """`everything` is the holders of all nodes, if they could be read."""
    node = on.node
    size = max(node.total.get(OBJECT_STORE, 0) - node.available.get(OBJECT_STORE, 0), 0) // UNIT
    # A raylet reports one byte when all of its objects have been spilled.
    amount = f"{byte_size(size)} of objects" if size > 1 else "objects, perhaps spilled to disk,"
    price = hourly(on.per_hour, estimated=on.estimated)
    sentences = [f"the node holds {amount} and nothing else, at {price}"]
    if since_s is not None:
        sentences.append(f"that has been so for at least {age(since_s, now_s)}")
    holders = everything.holders if everything else ()
    # Drivers own most objects, and the oldest is the likeliest to have forgotten some.
    alive = sorted(
        (
            x
            for x in holders
            if x.job and x.kind is not HolderKind.PLACEMENT_GROUP and not x.internal
        ),
        key=lambda x: (x.kind is not HolderKind.DRIVER, (x.job and x.job.start_s) or now_s),
    )
    jobs = list(dict.fromkeys(each.job for each in alive if each.job))
    names = list(
        dict.fromkeys(
            f"Serve app {short(x.app)}" if x.app else f"job {short(x.job.name)}"
            for x in alive
            if x.job
        )
    )
    owners = "Ray's GCS does not say who owns the objects"
    if everything and names:
        is_cut = names[MAX_NAMED:] or everything.omitted
        *others, last = names[:MAX_NAMED] + ["another job"] * bool(is_cut)
        owners += f", but it could be {' or '.join(filter(None, [', '.join(others), last]))}"
    sentences += [owners, f"`{COMMAND}` lists the references, and the process that holds each"]
    return HeldObjects(
        message="; ".join(sentences),
        size_bytes=size,
        since_time=timestamp(since_s),
        possible_owners=map(write_job, jobs[:MAX_OWNERS]),
        command=COMMAND,
    )
