"""Decides when tasks are submitted, and takes one autoscaler's samples."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.rig.cluster import connect
from benchmarks.rig.command import progress
from benchmarks.rig.contenders import Contender, Scenario
from benchmarks.rig.waiting import pause

LOAD_PULL_S = 1.0
"""How often a GCS asks its nodes for their demand, by default."""
SETTLE_S = 0.5
IDLE_TIMEOUT_S = 3600.0
# A new cluster now and then keeps a long run's samples like a short run's.
SAMPLES_PER_CLUSTER = 20


@dataclass(frozen=True)
class Sample:
    phase: float
    total_s: float
    """From submit to the provider call."""
    own_s: float
    """From the demand being visible in the GCS to the provider call."""


def draw_phases(count: int, seed: int) -> list[float]:
    """One random point in each of `count` equal parts of a cycle, in random order.

    Each is uniform over the cycle, and their mean varies far less than that of independent draws.
    """
    rng = random.Random(seed)
    return [(part + rng.random()) / count for part in rng.sample(range(count), count)]


def take_samples(contender: Contender, phases: Sequence[float]) -> list[Sample]:
    starts = range(0, len(phases), SAMPLES_PER_CLUSTER)
    batches = (phases[start : start + SAMPLES_PER_CLUSTER] for start in starts)
    return [sample for batch in batches for sample in _on_one_cluster(contender, batch)]


def _on_one_cluster(contender: Contender, phases: Sequence[float]) -> list[Sample]:
    # The shorter of the two periods divides the longer, so a phase in this is a phase in both.
    cycle_s = max(contender.loop_s, LOAD_PULL_S)
    # Real nodes starting on this machine would take its CPU from what is being measured.
    scenario = Scenario(len(phases) + 1, IDLE_TIMEOUT_S, nodes_join=False)
    samples = []
    progress(f"{contender.title}: starting a cluster for {len(phases)} samples")
    with contender.start(scenario) as autoscaler, connect(autoscaler) as cluster:
        # The latest provider call marks where the cycle stands, so the first cannot be a sample.
        last = cluster.scale_up()
        for phase in phases:
            pause(SETTLE_S)
            pause((last.call_s + phase * cycle_s - time.time()) % cycle_s)
            last = cluster.scale_up()
            sample = Sample(phase, last.call_s - last.submit_s, last.call_s - last.visible_s)
            progress(f"  total {sample.total_s:.3f} s, own {sample.own_s:.3f} s")
            samples.append(sample)
    return samples
