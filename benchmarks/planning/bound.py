"""A proven lower bound on the hourly cost of the new nodes in any plan that places all demand."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, linprog, milp

from benchmarks.planning.case import UNIT, Bundle, Case, Host, Json

Array = NDArray[np.float64]


class Item(NamedTuple):
    """Bundles that go on one node together; interchangeable with any equal item."""

    bundles: tuple[Bundle, ...]
    spread: int = 0  # For STRICT_SPREAD: how many of these its gang has.


def gang_items(gang: Sequence[Bundle]) -> Iterator[Item]:
    alike = Counter(gang)
    packs = defaultdict(list)
    for bundle in gang:
        if bundle.together:
            packs[bundle.together].append(bundle._replace(together=None))
        else:
            yield Item((bundle._replace(apart=None),), alike[bundle] if bundle.apart else 0)
    for members in packs.values():
        yield Item(tuple(members))


@dataclass
class Packing:
    """A relaxation of the case as vector bin packing. Node types come first among the bins."""

    demand: Array  # [item]
    size: Array  # [item, dimension]
    room: Array  # [bin, dimension]
    most: Array  # [bin, item]: how many fit on one such node.
    price: Array  # [bin]
    low: Array  # [bin]: limits on how many such nodes are used.
    high: Array
    is_new: Array  # [bin]
    budget: int  # Limit on all new nodes together.


def device_weight(share: int, k: int) -> float:
    """Fekete and Schepers' dual feasible function: shares of one device weigh at most 1."""
    devices, rest = divmod(share, UNIT)
    return devices + (rest / UNIT if (k + 1) * rest % UNIT == 0 else (k + 1) * rest // UNIT / k)


def relax(case: Case, demand: Mapping[Item, int]) -> Packing:
    items = [item for item, n in demand.items() if n]
    bundles = {bundle for item in items for bundle in item.bundles}
    names = sorted({name for bundle in bundles for name, _ in bundle.needs})
    keys = sorted({key for b in bundles for selector in b.selectors for key, _, _ in selector})
    shares = {dict(bundle.needs).get("GPU", 0) for bundle in bundles}
    ks = [k for k in (1, 2, 3) if any(device_weight(s, k) > s / UNIT for s in shares)]

    def size_of(bundle: Bundle) -> list[float]:
        needs = dict(bundle.needs)
        extra = [device_weight(needs.get("GPU", 0), k) for k in ks]
        return [needs.get(name, 0) / UNIT for name in names] + extra

    def room_of(host: Host) -> list[float]:
        gpu = host.free.get("GPU", 0)
        extra = [math.ceil(gpu / UNIT) - device_weight(-gpu % UNIT, k) for k in ks]
        return [host.free.get(name, 0) / UNIT for name in names] + extra

    classes = defaultdict(list)
    for node, host in case.nodes.items():
        classes[*map(host.free.get, names), *map(host.labels.get, keys)].append(node)
    hosts = [t.fresh for t in case.types.values()] + [case.nodes[c[0]] for c in classes.values()]
    room = np.array([room_of(host) for host in hosts])
    size = np.array([np.sum([size_of(b) for b in item.bundles], axis=0) for item in items])
    size = size.reshape(len(items), room.shape[1])
    counts = np.array([demand[item] for item in items], dtype=float)
    quotient = np.full((len(hosts), *size.shape), np.inf)
    np.divide(room[:, None, :], size, out=quotient, where=size > 0)
    most = np.floor(quotient.min(axis=2, initial=np.inf) + 1e-9)
    most = np.minimum(most, counts // [item.spread or 1 for item in items])
    for i, item in enumerate(items):
        if any(bundle.selectors for bundle in item.bundles):
            most[:, i] *= [all(b.accepts(host.labels) for b in item.bundles) for host in hosts]
    # A node that has idled out may be used or be traded for another; allow both at once.
    live = case.workers()
    fixed = Counter(h.kind for h in case.nodes.values() if not h.is_head and not h.expired)
    free = [0.0] * len(classes)
    scale = np.maximum(room.max(axis=0), 1.0) / 100
    return Packing(
        demand=counts,
        size=size / scale,
        room=room / scale,
        most=most,
        price=np.array([t.price for t in case.types.values()] + free),
        low=np.array([max(0, t.least - live[name]) for name, t in case.types.items()] + free),
        high=np.array(
            [max(0.0, t.most - fixed[name]) for name, t in case.types.items()]
            + [float(len(nodes)) for nodes in classes.values()]
        ),
        is_new=np.array([1.0] * len(case.types) + free),
        budget=max(0, case.max_workers - fixed.total()),
    )


def best_load(p: Packing, j: int, value: Array) -> tuple[float, Array]:
    """A ceiling on the value that one node of bin j can hold, and the best load found."""
    most = p.most[j] * (value > 0)
    if not p.high[j] or (most @ p.size <= p.room[j]).all():
        return float(most @ value), most
    fit = LinearConstraint(p.size.T, ub=p.room[j])
    options = {"mip_rel_gap": 1e-6, "node_limit": 500}
    found = milp(-value, constraints=fit, integrality=1, bounds=Bounds(0, most), options=options)
    if found.x is None:
        return float(most @ value), most * 0
    return -min(found.mip_dual_bound, found.fun), found.x.round()


def pattern_cuts(p: Packing, rounds: int = 60) -> Iterator[tuple[Array, float]]:
    """Column generation, yielding inequalities ``holds @ nodes >= needed``.

    Whatever values the items are given, the nodes must be able to hold the value of all
    demand. So each inequality is valid whether or not the generation has converged.
    """
    n_bins, n_items = p.most.shape
    bins = np.eye(n_bins)
    columns = [np.r_[-row, np.zeros(n_bins + 1)] for row in np.eye(n_items)]  # Left unplaced.
    costs = [1000 * p.price.max()] * n_items
    loads = [(j, np.eye(n_items)[i] * p.most[j, i]) for j, i in np.argwhere(p.most > 0)]
    loads += [(j, np.zeros(n_items)) for j in np.flatnonzero(p.low)]  # Empty, for min_workers.
    for _ in range(rounds):
        columns += [np.r_[-load, bins[j], p.is_new[j]] for j, load in loads]
        costs += [p.price[j] for j, _ in loads]
        matrix = np.array(columns).T
        floors = -matrix[n_items:-1][p.low > 0]
        master = linprog(
            costs,
            A_ub=np.vstack([matrix, floors]),
            b_ub=np.r_[-p.demand, p.high, p.budget, -p.low[p.low > 0]],
        )
        if master.status != 0:
            return
        duals = master.ineqlin.marginals
        value = np.maximum(-duals[:n_items], 0)
        hurdle = p.price - duals[n_items : n_items + n_bins] - duals[n_items + n_bins] * p.is_new
        hurdle[p.low > 0] += duals[n_items + n_bins + 1 :]
        best = [best_load(p, j, value) for j in range(n_bins)]
        yield np.array([ceiling for ceiling, _ in best]) + 1e-6, float(value @ p.demand)
        loads = [
            (j, load)
            for j, (_, load) in enumerate(best)
            if p.high[j] and load @ value > hurdle[j] + 1e-6
        ]
        if not loads:
            return


def lower_bound(case: Case, demand: Mapping[Item, int], seconds: float = 30) -> Json:
    """Buy whole nodes whose pooled room holds the demand and that meet the pattern cuts."""
    p = relax(case, demand)
    if not (p.most[p.high > 0] > 0).any(axis=0).all():
        return {"dollars_per_hour": None, "reason": "some demand fits no node"}
    n_bins, n_items = p.most.shape
    j, i = np.nonzero(p.most * p.high[:, None])
    flows = np.arange(len(j))  # Variables: nodes per bin, then the amount of item i in bin j.
    by_item = sparse.csr_array((np.ones(len(j)), (i, flows)), shape=(n_items, len(j)))
    by_bin = sparse.csr_array((np.ones(len(j)), (j, flows)), shape=(n_bins, len(j)))
    cuts = list(pattern_cuts(p)) if 0 < n_items <= 64 else []

    def row(nodes: Any, flow: Any = None, lb: Any = -np.inf, ub: Any = 0) -> LinearConstraint:
        nodes = sparse.csr_array(nodes)
        flow = sparse.csr_array((nodes.shape[0], len(j))) if flow is None else flow
        return LinearConstraint(sparse.hstack([nodes, flow], format="csr"), lb, ub)

    rows = [row(p.is_new[None], ub=p.budget), row((n_items, n_bins), by_item, p.demand, np.inf)]
    rows += [row(-np.diag(r), by_bin * s[i]) for r, s in zip(p.room.T, p.size.T, strict=True)]
    rows += [row(holds[None], lb=needed, ub=np.inf) for holds, needed in cuts]
    if n_items <= 256:
        rows.append(row(-(by_bin * p.most[j, i]).T, sparse.eye_array(len(j))))
    objective = np.r_[p.price, np.zeros(len(j))]
    limits = Bounds(np.r_[p.low, np.zeros(len(j))], np.r_[p.high, p.demand[i]])
    fractional = milp(objective, constraints=rows, bounds=limits)
    integral = milp(
        objective,
        constraints=rows,
        bounds=limits,
        integrality=np.r_[p.is_new, np.zeros(len(j))],
        options={"mip_rel_gap": 1e-4, "node_limit": 2000, "time_limit": seconds},
    )
    if 2 in (fractional.status, integral.status):
        return {"dollars_per_hour": None, "reason": "not all demand fits within the limits"}
    if fractional.status != 0:
        return {"dollars_per_hour": None, "reason": f"solver failed: {fractional.message}"}
    bound = max(fractional.fun, integral.mip_dual_bound or 0.0)
    return {"dollars_per_hour": math.floor(bound * 1e4 + 1e-3) / 1e4}


def demand_of(case: Case) -> Counter[Item]:
    demand: Counter[Item] = Counter()
    for bundle, n in case.requests:
        demand[Item((bundle,))] += n
    for gang in case.gangs:
        demand.update(gang_items(gang))
    return demand
