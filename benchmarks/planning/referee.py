"""Checks a plan's placements against its case, and prices it.

A fraction of a GPU must fit on one device. The state does not say how a live node's free share is
split over devices, so it is taken to be whole devices plus at most one partly used device.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from benchmarks.planning.case import UNIT, Bundle, Case, Host, Json


class Malformed(ValueError):
    """The plan does not follow the format."""


def whole(value: object, what: str, least: int = 0, below: float = math.inf) -> int:
    if type(value) is not int or not least <= value < below:
        raise Malformed(f"{what} is {value!r}")
    return value


def fits_devices(free: int, shares: Sequence[int]) -> bool:
    """Exact: can the GPU shares be laid out so that no fraction straddles two devices?"""
    devices = free // UNIT - sum(share // UNIT for share in shares)
    fractions = sorted((share % UNIT for share in shares if share % UNIT), reverse=True)
    stack = [(0, (free % UNIT, *[UNIT] * devices))] if devices >= 0 else []
    seen = set()
    while stack:
        done, rooms = stack.pop()
        if done == len(fractions):
            return True
        for room in sorted({r for r in rooms if r >= fractions[done]}, reverse=True):
            at = rooms.index(room)
            after = done + 1, tuple(sorted((*rooms[:at], room - fractions[done], *rooms[at + 1 :])))
            if after not in seen:
                seen.add(after)
                stack.append(after)
    return False


def node_faults(host: Host, load: Counter[Bundle]) -> Iterator[str]:
    used: Counter[str] = Counter()
    spread: Counter[str] = Counter()
    for bundle, n in load.items():
        used.update({name: amount * n for name, amount in bundle.needs})
        if not bundle.accepts(host.labels):
            yield "label: a bundle's selector does not match the node"
        if bundle.apart:
            spread[bundle.apart] += n
    for label, n in spread.items():
        if n + (label in host.labels) > 1:
            yield f"strict_spread: two bundles of {label} share the node"
    for name, amount in used.items():
        if amount > host.free.get(name, 0):
            yield f"capacity: {amount / UNIT} {name} wanted, {host.free.get(name, 0) / UNIT} free"
    if 0 < used["GPU"] <= host.free.get("GPU", 0):
        shares = [
            a for b, n in load.items() for name, a in b.needs if name == "GPU" for _ in range(n)
        ]
        if not fits_devices(host.free["GPU"], shares):
            yield "gpu_device: the GPU fractions fit in sum but not device by device"


@dataclass
class Reading:
    """What a plan says, once its format has been checked."""

    launch: Counter[str]
    terminate: set[str]
    loads: list[tuple[str | None, Host, int, Counter[Bundle]]] = field(default_factory=list)
    requests: Counter[int] = field(default_factory=Counter)
    gangs: dict[int, list[tuple[int, int, int]]] = field(default_factory=dict)


def read_plan(case: Case, plan: Json) -> Reading:
    launch = Counter({k: whole(n, f"launch count of {k}") for k, n in plan["launch"].items()})
    reading = Reading(launch, set(plan["terminate"]))
    if unknown := (launch.keys() - case.types.keys()) | (reading.terminate - case.nodes.keys()):
        raise Malformed(f"unknown node types or nodes: {sorted(unknown)}")
    for at, entry in enumerate(plan["placements"]):
        node, load = entry["node"], Counter[Bundle]()
        host = case.types[entry["node_type"]].fresh if node is None else case.nodes[node]
        copies = whole(entry["count"], "node count", 1, math.inf if node is None else 2)
        if host.kind != entry["node_type"]:
            raise Malformed(f"{node} is a {host.kind}, not a {entry['node_type']}")
        for ref in entry["bundles"]:
            if "gang" in ref:
                g = whole(ref["gang"], "gang index", below=len(case.gangs))
                b = whole(ref["bundle"], "bundle index", below=len(case.gangs[g]))
                reading.gangs.setdefault(g, []).append((b, at, copies))
                load[case.gangs[g][b]] += 1
            else:
                r = whole(ref["request"], "request index", below=len(case.requests))
                n = whole(ref["count"], "bundle count", 1)
                reading.requests[r] += n * copies
                load[case.requests[r][0]] += n
        reading.loads.append((node, host, copies, load))
    return reading


def placement_faults(case: Case, reading: Reading) -> Iterator[str]:
    listed = Counter(node for node, *_ in reading.loads if node is not None)
    yield from (f"duplicate_node: {node}" for node, n in listed.items() if n > 1)
    for at, (node, host, _, load) in enumerate(reading.loads):
        yield from (f"{fault} (placement {at})" for fault in node_faults(host, load))
        if load and node in reading.terminate:
            yield f"terminate: {node} is given work"
    for r, n in reading.requests.items():
        if n > case.requests[r][1]:
            yield f"excess: request {r} is placed {n} times, wanted {case.requests[r][1]}"
    for g, spots in reading.gangs.items():
        gang = case.gangs[g]
        if sorted((b, copies) for b, _, copies in spots) != [(b, 1) for b in range(len(gang))]:
            yield f"gang: gang {g} must have every bundle placed exactly once, or none"
        homes = {(gang[b].together, at) for b, at, _ in spots if gang[b].together}
        if len(homes) > len({label for label, _ in homes}):
            yield f"strict_pack: gang {g} is split over nodes"


def count_faults(case: Case, reading: Reading) -> Iterator[str]:
    before = case.workers()
    stopped = [case.nodes[node] for node in reading.terminate]
    kept = before - Counter(host.kind for host in stopped if not host.is_head)
    filled: Counter[str] = Counter()
    for node, host, copies, _ in reading.loads:
        filled[host.kind] += copies if node is None else 0
    for name, spec in case.types.items():
        launched = reading.launch[name]
        if not filled[name] <= launched <= max(filled[name], spec.least - kept[name]):
            yield f"launch: {launched} of {name} launched, {filled[name]} in placements"
        if launched + kept[name] > spec.most:
            yield f"type_max: {launched + kept[name]} of {name}, at most {spec.most}"
        if launched + kept[name] < spec.least:
            yield f"type_min: {launched + kept[name]} of {name}, at least {spec.least}"
    if (total := reading.launch.total() + kept.total()) > case.max_workers:
        yield f"global_max: {total} workers, at most {case.max_workers}"
    if any(host.is_head for host in stopped):
        yield "terminate: the head node"
    # A node that has not idled out may go only to get back under a limit.
    surplus = before - Counter({name: spec.most for name, spec in case.types.items()})
    forced = Counter(host.kind for host in stopped if not host.expired and not host.is_head)
    if (forced - surplus).total() > max(0, (before - surplus).total() - case.max_workers):
        yield "terminate: a node that is neither idle past the timeout nor over a limit"


def neglected(case: Case, reading: Reading) -> int:
    """Requests left out although one more would fit on a node that is up or may be added."""
    kept = case.workers() - Counter(case.nodes[node].kind for node in reading.terminate)
    after = kept + reading.launch
    busy = reading.terminate | {node for node, *_ in reading.loads}
    spots = [(host, load) for _, host, _, load in reading.loads]
    spots += [(host, Counter()) for node, host in case.nodes.items() if node not in busy]
    if after.total() < case.max_workers:
        spots += [(t.fresh, Counter()) for name, t in case.types.items() if after[name] < t.most]
    return sum(
        wanted - reading.requests[r]
        for r, (bundle, wanted) in enumerate(case.requests)
        if wanted > reading.requests[r]
        and any(not any(node_faults(h, load + Counter([bundle]))) for h, load in reversed(spots))
    )


def verify(case: Case, plan: Json) -> Json:
    try:
        reading = read_plan(case, plan)
    except (Malformed, KeyError, TypeError, AttributeError) as error:
        return {"valid": False, "faults": [f"format: {error!r}"]}
    faults = [*placement_faults(case, reading), *count_faults(case, reading)]
    requests = [reading.requests.total(), sum(n for _, n in case.requests)]
    gangs = [len(reading.gangs), sum(map(bool, case.gangs))]
    price = sum(case.types[name].price * n for name, n in reading.launch.items())
    return {
        "valid": not faults,
        "faults": faults,
        "complete": requests[0] == requests[1] and gangs[0] == gangs[1],
        "dollars_per_hour": round(price, 4),
        "nodes_launched": reading.launch.total(),
        "requests_placed_of": requests,
        "gangs_placed_of": gangs,
        "neglected_requests": 0 if faults else neglected(case, reading),
    }
