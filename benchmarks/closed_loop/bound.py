"""A lower bound on the bill of a run: the cheapest node-hours that hold the work's resource-hours.

It takes boots to be free, and work to move between nodes at no cost, so no autoscaler reaches it.
"""

from collections import defaultdict

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from heliostat.model.demand import Bundle
from heliostat.model.prices import prices_of
from heliostat.planner.supply.node_fit import fit_on_type
from heliostat_sim.engine import Simulation


def lower_bound(simulation: Simulation) -> float:
    """For the workers, and the work that has run so far."""
    hours: defaultdict[Bundle, float] = defaultdict(float)
    now_s, spec = simulation.now_s, simulation.spec
    for job in simulation.ray.jobs:
        ran_s = (job.end_s or now_s) - job.submit_s - job.waited_s(now_s) - job.lost_s
        for bundle in job.work.bundles:
            hours[bundle] += ran_s / 3600
    types = [each for each in spec.node_types.values() if each.max_workers]
    # The columns are the hours of each type, and then the hours of each bundle on each type.
    pairs = [(n, b, t) for n, b in enumerate(hours) for t in types if fit_on_type(b, t)]
    rows = {(t.name, name): None for t in types for name in t.resources}
    row_of = {key: n for n, key in enumerate(rows)}
    room = sparse.lil_array((len(rows), len(types) + len(pairs)))
    placed = sparse.lil_array((len(hours), len(types) + len(pairs)))
    for column, each in enumerate(types):
        for name in each.resources:
            room[row_of[each.name, name], column] = -1
    for column, (row, bundle, each) in enumerate(pairs, len(types)):
        placed[row, column] = 1
        for name, units in bundle.shape:
            room[row_of[each.name, name], column] = units / each.resources[name]
    prices = prices_of(spec).per_host
    cost = [prices[each.name] for each in types] + [0.0] * len(pairs)
    return float(linprog(cost, room, np.zeros(len(rows)), placed, list(hours.values())).fun)
