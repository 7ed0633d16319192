"""Each reason's message, and each that the docs quote, is made of the source's own phrases."""

import ast
import functools
import json
import re

import pytest

from heliostat.model.reason import Code
from tests.support.programs import ROOT

# What an example fills in: figures, units, names, and punctuation.
VALUE = re.compile(
    r"\d[\d.]*%?|in \(a\)|[…{}(),;:\" -]|(s|min|hours|days?|x|nodes?|workers|bundles|events|pending"
    r"|cpu|gpu|CPU|GPU|GiB|memory|PACK|zone|suspended|deleted|nothing|max_concurrent_drains)\b"
)


# Many of these are in no other test, which would mostly match on the code. `…` is a part left out.
EXAMPLES = {
    Code.NO_TYPE_FITS: 'no node type has 2 GPU; the most is 1 GPU, on node type "gpu"',
    Code.NO_LABEL_MATCH: (
        "no node type with enough resources matches the label selector zone in (a)"
    ),
    Code.GANG_TOO_LARGE: "the group needs 5 separate nodes, and the maximums allow 4",
    Code.TYPE_MAXIMUM: 'node type "cpu" is at its maximum of 3 nodes',
    Code.CLUSTER_MAXIMUM: "the cluster is at its maximum of 50 workers",
    Code.SPENDING_CAP: (
        'max_price_per_hour is 12.00, the workers already cost 10.00 an hour, and node type "gpu"'
        " costs 5.00 a node"
    ),
    Code.NO_LOCALITY: "all bundles need nodes with the same zone, and the limits allow too few",
    Code.UPSCALING_SPEED: "upscaling_speed is 1, so more nodes follow as others join",
    Code.LAUNCH_STAGED: (
        "waiting CPU work could fill new accelerator nodes, so they are launched in stages"
    ),
    Code.SHORT_BACKLOG: (
        "tasks like these run for about 2 s, so waiting for the existing nodes is cheaper than a "
        "new node, which takes 90 s to boot"
    ),
    Code.BACKING_OFF: 'node type "gpu" is backed off after a failed launch: …',
    Code.NOT_SCHEDULED: (
        "Ray did not schedule this work even on a new node, so no more are launched; …"
    ),
    Code.NODES_FULL: "only existing nodes can run this work, and they are full",
    Code.READ_ONLY: "with no config to act on, Heliostat only observes",
    Code.DEMAND: "for 3 pending tasks or actors (1 GPU each), at 15.00 an hour",
    Code.MINIMUM: 'node type "cpu" has a minimum of 2 nodes',
    Code.REQUESTED_RESOURCES: "for 8 bundles (1 CPU each) from request_resources, at 0.40 an hour",
    Code.SPARE: "for 2 bundles (1 GPU each) of spare capacity, at 10.00 an hour",
    Code.REPLACEMENT: "the node will take over from a draining node",
    Code.FORECAST: (
        'work needed 4 nodes of type "gpu" at about this time in each of the last two days'
    ),
    Code.HEADROOM: (
        'demand keeps growing: 60% of the time lately, it rose by at least 2 nodes of type "gpu" '
        "in the time that a node takes to boot"
    ),
    Code.CHEAPER_NODE: "to take over the work of a more expensive node",
    Code.REQUESTED_BY_CALLER: "a caller of ApplyPlan asked for this change",
    Code.IDLE_TIMEOUT: "the node has been idle for 90 s, past the idle timeout of 60 s",
    Code.OVER_MAXIMUM: 'node type "cpu" has 5 nodes, over its maximum of 3',
    Code.EVICTED: "the node has been over a maximum for 10 min (over_maximum_deadline_s)",
    Code.NOT_NEEDED: "no work has needed the node for 60 s",
    Code.STALLED: "the launch has stalled: …",
    Code.GANG_DEADLINE: (
        "only 3 of the group's 4 nodes came in time, so they were released; Heliostat tries again"
        " in 5 min"
    ),
    Code.OUTDATED: "the node is idle, and its launch config has changed",
    Code.IN_THE_WAY: (
        "work that cannot run on this node has waited for over 5 min, and the limits allow "
        "another node only if this one goes"
    ),
    Code.ACCELERATORS_UNUSED: (
        "the node's accelerators have been unused for 5 min, and a much cheaper node can replace it"
    ),
    Code.CONSOLIDATED: "the node's Serve replicas fit on other nodes, for 4.00 an hour less",
    Code.NOT_READY: "the node has been unready for 5 min: …",
    Code.HEAD: "the node is the head, which Heliostat never removes",
    Code.BUSY: "a placement group reserves resources on the node",
    Code.BUSY_OVER_MAXIMUM: (
        'node type "cpu" has 5 nodes, over its maximum of 3, but this node still has work'
    ),
    Code.HOLDING_OBJECTS: "the node runs nothing, but holds objects that are still in use",
    Code.NEEDED_BY_JOB: (
        "Ray calls the node idle, but a driver, a starting actor or an actor's owner would die "
        "with it"
    ),
    Code.WAITING_FOR_GANG: (
        "1 PACK placement group (4 x {1 GPU}) has 3 of its 4 nodes, which wait for the rest and "
        "have been idle for 0.5 GPU-hours so far"
    ),
    Code.KEEPS_ITS_PLACE: "the launch has stalled, but no other node type can run its work: …",
    Code.WITHIN_GRACE: "no work needs the node, and its launch is cancelled if that lasts 60 s",
    Code.MAY_BE_NEEDED_BY_JOB: (
        "the node is due to go, but the GCS has not yet said if a driver or an actor's owner is "
        "on it"
    ),
    Code.IDLE_WITHIN_TIMEOUT: "the node has been idle for less than its idle timeout of 60 s",
    Code.REPLICA_IN_USE: "another host of the node's replica has to stay",
    Code.SHRINK_NOT_ALLOWED: (
        "Vertex AI chooses which node to remove when a pool shrinks, so work that starts "
        "meanwhile could be lost; …"
    ),
    Code.DRAIN_BUDGET: "the node waits its turn to be drained, since max_concurrent_drains is 2",
    Code.UNMANAGED: "the provider does not list this machine, so Heliostat never removes it",
    Code.SCALING: "launch 1 x gpu; remove 2 x cpu",
    Code.WAITING_FOR_NODES: "waiting for 3 nodes to join",
    Code.DEMAND_UNMET: "some demand waits: the cluster is at its maximum of 50 workers",
    Code.STEADY: "no demand needs a new node, and no node is due to leave",
    Code.NO_DATA: "no node has sent a heartbeat yet",
    Code.ORPHANED: (
        'the cluster still has 2 nodes of type "gpu", which is no longer in the config, at about '
        "10.00 an hour; each is removed once it is idle"
    ),
    Code.UNDERSIZED: (
        'node type "cpu" declares 32 GiB memory, but its latest node came up with 22 GiB memory'
    ),
    Code.UNDERUSED: (
        'the work on 4 nodes of type "gpu" would fit on one node, which would save 36.00 an hour,'
        " or 26,280.00 a month"
    ),
    Code.RESIZING: "cpu-1 is growing in place to {4 CPU, 8 GiB memory}",
    Code.RESIZED: "the pod now has {4 CPU, 8 GiB memory}",
    Code.CANNOT_RESIZE: (
        "cpu-1 cannot grow any further in place: the pod's Kubernetes node had room for only 2 CPU"
    ),
    Code.CLUSTER_IN_USE: (
        "the cluster will be suspended after 30 min without use (idleTerminationOptions), but Ray"
        " Serve is running"
    ),
    Code.CLUSTER_IDLE: (
        "nobody has used the cluster since …, so it will be suspended at … (idleTerminationOptions)"
    ),
    Code.IDLE_TERMINATION_HELD: (
        "the cluster will not be suspended for being idle while this lasts: …"
    ),
    Code.IDLE_TERMINATION_FAILED: (
        "the cluster cannot be deleted for being idle (idleTerminationOptions): …"
    ),
    Code.CLUSTER_SUSPENDED: (
        "the cluster is suspended, since nobody has used it for 30 min (idleTerminationOptions); …"
    ),
    Code.CLUSTER_DELETED: (
        "the cluster is deleted, since nobody has used it for 30 min (idleTerminationOptions)"
    ),
    Code.ACCEPTED: "the provider has accepted the launch",
    Code.ALLOCATED: "the provider created the instance for …",
    Code.ADOPTED: "the instance exists, but Heliostat has no record of launching it",
    Code.JOINED: "Ray lists the node as alive",
    Code.LAUNCH_FAILED: "the node did not join Ray within 60 min",
    Code.LAUNCH_DROPPED: "someone else lowered the node type's replica count",
    Code.NODE_MISSING: "Ray no longer lists the node, which may come back",
    Code.NODE_DEAD: "Ray lists the node as dead",
    Code.RESTARTING: "Ray is restarted here, since another host of the replica stays",
    Code.DRAINED_BY_OTHERS: "someone else asked Ray to drain the node",
    Code.DRAIN_FAILED: "Ray refused the drain: …",
    Code.DELETED_BY_OTHERS: "the provider is deleting the instance",
    Code.WITHDRAWN: (
        "Heliostat stopped acting before it had carried out this decision, and will plan again"
    ),
    Code.ACTING: "Heliostat is scaling the cluster",
    Code.SCALE_UP_ONLY: "in scale-up-only mode, Heliostat removes no running node",
    Code.SHADOW_MODE: "in shadow mode, Heliostat only compares its plans with Ray's autoscaler",
    Code.PAUSED: "scaling is paused until …, at the request of …",
    Code.OTHER_WRITER: "another Heliostat holds this cluster: …",
    Code.UNCONFIRMED: "Heliostat cannot confirm that it is the cluster's only autoscaler: …",
    Code.WOULD_LAUNCH_OTHERS: "Ray launched 1 x gpu; Heliostat would have launched 1 x cpu (…)",
    Code.WOULD_LAUNCH: (
        "Heliostat would have launched 1 x gpu (…); Ray launched none, and the need ended after "
        "40 s"
    ),
    Code.WOULD_NOT_LAUNCH: (
        "Ray launched 1 x gpu; Heliostat would have launched nothing (no demand needs a new node)"
    ),
    Code.WOULD_REMOVE: "Heliostat would have removed gpu-1 (…); Ray has kept it for 5 min",
    Code.WOULD_KEEP: "Ray removed gpu-1; Heliostat would have kept it (…)",
    Code.CONFIG_LOADED: "the config has changed and is in use",
    Code.CONFIG_INVALID: "the last good config stays in use: …",
    Code.EVENTS_DROPPED: "200 events did not fit in the sender's queue",
}


def quoted():
    """Every message that `reasons.md` quotes, as JSON or in a column of examples."""
    found, column = {}, None
    for line in (ROOT / "docs" / "reasons.md").read_text().splitlines():
        cells = [each.strip(" `") for each in line.split("|")[1:-1]]
        if line.startswith("{"):
            reason = json.loads(line)
            found[reason["code"]] = reason["message"]
        elif line.startswith("| Code "):
            column = cells.index("Example") if "Example" in cells else None
        elif line.startswith("| `") and column:
            found[cells[0]] = cells[column]
    assert found
    return found


@functools.cache
def phrases():
    """The source's strings, and the fixed parts of its f-strings, that have a space in them."""
    found = set()
    for path in (*ROOT.glob("libs/heliostat/**/*.py"), *ROOT.glob("services/**/*.py")):
        for node in () if "_pb2" in path.name else ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and " " in node.value:
                found.update(filter(None, (each.strip() for each in node.value.split("{}"))))
    return found


def unexplained(example):
    """The end of the example from where it stops being whole phrases and values."""
    used = [each for each in phrases() if each in example]
    # One that ends in "; …" is the start of a longer phrase.
    opening = example.removesuffix(" …") if example.endswith("; …") else None
    reached = {0}
    for start in range(len(example)):
        if start not in reached:
            continue
        reached.update(start + len(each) for each in used if example.startswith(each, start))
        if value := VALUE.match(example, start):
            reached.add(value.end())
        if opening and " " in (rest := opening[start:]):
            reached.update(len(example) for each in phrases() if each.startswith(rest))
    return example[max(reached) :]


@pytest.mark.parametrize("code", Code)
def test_example_is_worded_as_the_source_words_it(code):
    assert len(EXAMPLES[code].split()) > 3
    assert unexplained(EXAMPLES[code]) == ""


def test_page_of_reasons_quotes_those_examples():
    assert quoted().items() <= EXAMPLES.items()


def test_words_that_troubleshooting_says_to_look_for_are_in_the_source():
    cells = re.findall(r"^\| (.*?) \|", (ROOT / "docs" / "troubleshooting.md").read_text(), re.M)
    parts = [x for each in re.findall("`(.*?)`", " ".join(cells)) for x in each.split(" NODE ")]
    assert len(parts) > 10
    assert [x for x in parts if not any(x in phrase for phrase in phrases())] == []


@pytest.mark.parametrize(
    "reworded",
    [
        'node type "cpu" is at its limit of 3 nodes',
        "the node has been idle for 90 s, past the timeout of 60 s",
        "Ray did not schedule this work, so no more are launched; …",
    ],
)
def test_example_that_the_source_does_not_have_is_noticed(reworded):
    assert unexplained(reworded)
