"""The seeded cases: 14 *families* of workloads, and *ladders* that grow in one direction."""

import random
from collections.abc import Callable, Sequence
from functools import partial

from benchmarks.planning.builder import ACCELERATOR, MARKET, ZONE, Builder, shape, where
from benchmarks.planning.machines import AWS, GCP

GENERAL = "m5.2xlarge m5.8xlarge c5.4xlarge c5.9xlarge r5.2xlarge r5.8xlarge"
MIXED = f"{GENERAL} g4dn.xlarge g4dn.12xlarge g5.2xlarge g5.12xlarge"


def cpu_uniform(b: Builder) -> None:
    """The control: one shape and prices linear in size, so any tight packing is optimal."""
    b.offer("m5.xlarge m5.4xlarge m5.16xlarge")
    b.tasks(b.about(2000), shape(1))


def small_burst(b: Builder) -> None:
    b.offer(MIXED)
    b.tasks(b.about(20), shape(1))
    b.tasks(b.about(5), shape(2, 6))
    b.tasks(b.about(3), shape(1, gpu=1))


def data_cpu_gpu(b: Builder) -> None:
    b.offer(MIXED)
    b.tasks(b.about(1200), shape(1))
    b.tasks(b.about(400), shape(1, 2))
    b.tasks(b.about(100), shape(2, 8))
    b.tasks(b.about(60), shape(1, gpu=1))
    b.tasks(b.about(20), shape(4, 12, 1))


def memory_heavy(b: Builder) -> None:
    b.offer(f"{GENERAL} r5.4xlarge r5.16xlarge x2idn.16xlarge")
    for count, cpu, gib in [(300, 1, 6), (120, 2, 24), (40, 4, 60), (10, 8, 200), (200, 2, 1)]:
        b.tasks(b.about(count), shape(cpu, gib))


def fractional_gpu(b: Builder, fractions: Sequence[float] = (0.5, 0.25, 0.125)) -> None:
    b.offer("m5.2xlarge g4dn.xlarge g4dn.2xlarge g4dn.12xlarge g5.xlarge g5.12xlarge")
    for rank, fraction in enumerate(fractions):
        b.tasks(b.about(160 // (rank + 1)), shape(b.rng.choice([1, 2]), 2, fraction))


def tune_pack(b: Builder, trials: int = 120) -> None:
    b.offer("m5.2xlarge m5.8xlarge c5.9xlarge g4dn.2xlarge g4dn.12xlarge g5.4xlarge")
    for _ in range(trials):
        worker = b.rng.choice([shape(2), shape(4, 8), shape(2, gpu=1)])
        b.gang("PACK", [shape(1)] + [worker] * b.rng.choice([1, 2, 4]))


def train_spread(b: Builder) -> None:
    b.offer(" ".join(GCP))
    for worker in [shape(8, 32, 4), shape(4, 16, 1), shape(8, 40, 1, "A100"), shape(6, 16)]:
        for _ in range(b.about(3)):
            b.gang("STRICT_SPREAD", [worker] * b.rng.choice([4, 8, 16]))


def llm_strict_pack(b: Builder) -> None:
    b.offer("m5.2xlarge g5.2xlarge g5.12xlarge g5.48xlarge g6.xlarge g6.12xlarge")
    b.offer("g6e.xlarge g6e.12xlarge p4d.24xlarge p5.48xlarge")
    models = [(16, 1, "A10G L4"), (12, 2, "A10G L4"), (8, 4, "L40S A100"), (4, 8, "A100 H100")]
    for replicas, tensor_parallel, cards in models:
        for _ in range(b.about(replicas)):
            bundles = [shape(1)] + [shape(1, 8, 1)] * tensor_parallel
            b.gang("STRICT_PACK", bundles, where(ACCELERATOR, *cards.split()))
    b.tasks(b.about(16), shape(1))


def label_selectors(b: Builder) -> None:
    for zone in ("us-east-1a", "us-east-1b"):
        b.offer("m5.4xlarge c5.9xlarge r5.4xlarge g4dn.2xlarge g5.2xlarge g6.12xlarge", zone=zone)
        b.offer("m5.4xlarge g5.2xlarge", limit=10, zone=zone, spot=True)
    b.tasks(b.about(400), shape(1, 1))
    b.tasks(b.about(200), shape(1, 3), where(ZONE, "us-east-1a"))
    b.tasks(b.about(80), shape(2, 10), where(MARKET, "spot", negate=True))
    b.tasks(b.about(30), shape(2, 8, 1), where(ACCELERATOR, "A10G", "L4"))
    not_t4 = where(ACCELERATOR, "T4", negate=True)
    b.tasks(b.about(20), shape(4, 8, 1), not_t4, where(ZONE, "us-east-1b"))


def tight_limits(b: Builder) -> None:
    """More demand than ``max_workers`` allows, and one request that fits no node type."""
    data_cpu_gpu(b)
    b.max_workers = 30
    b.tasks(2, shape(1, gpu=16))
    for _ in range(3):
        b.gang("STRICT_SPREAD", [shape(4, 8, 1)] * 4)


def quota_spill(b: Builder) -> None:
    """Everything fits, but the cheapest types run out."""
    b.offer("e2-standard-16 n2-highcpu-32 g2-standard-8 g2-standard-24", limit=12)
    b.offer("n2-standard-8 n2-standard-32 n2-highmem-32 g2-standard-48 a2-highgpu-4g", limit=40)
    b.tasks(b.about(900), shape(1, 0.5))
    b.tasks(b.about(150), shape(2, 9))
    b.tasks(b.about(60), shape(3, 10, 1))


def partly_used(b: Builder) -> None:
    b.offer(MIXED)
    b.types["m5.2xlarge"]["min_workers"] = 20
    work = [shape(1), shape(2, 6), shape(4, 20), shape(7, 8), shape(2, 8, 1)]
    for _ in range(60):
        b.node(b.rng.choice(MIXED.split()), b.rng.choices(work, k=b.rng.randint(2, 9)))
    for idle_s in (30, 600, 600, 900):
        b.node(b.rng.choice(MIXED.split()), idle_s=idle_s)
    for bundle, count in zip(work, (900, 300, 120, 60, 80), strict=True):
        b.tasks(b.about(count), bundle)


def everything(b: Builder) -> None:
    b.offer(" ".join(AWS), limit=40)
    for _ in range(20):
        b.node(b.rng.choice(MIXED.split()), [shape(2, 4)] * b.rng.randint(2, 12))
    for bundle in [shape(1), shape(2, 3), shape(1, 12), shape(6, 20), shape(1, 2, 0.5)]:
        b.tasks(b.about(100), bundle)
    b.tasks(b.about(12), shape(2, 8, 1), where(ACCELERATOR, "A10G", "L4"))
    for _ in range(b.about(5)):
        b.gang("PACK", [shape(1)] + [shape(4, 8)] * 3)
        b.gang("STRICT_PACK", [shape(2, 16, 1)] * b.rng.choice([2, 4]))
        b.gang("STRICT_SPREAD", [shape(4, 16, 1)] * 4)


def ladder_nodes(b: Builder, nodes: int) -> None:
    """A busy cluster: about one node in ten has room, and demand is five tasks per node."""
    b.offer(GENERAL)
    work = [shape(1, 1), shape(2, 6), shape(4, 8)]
    for _ in range(nodes):
        full = b.rng.random() < 0.9
        running = b.rng.choices(work, k=b.rng.randint(1, 8)) + [shape(1)] * (36 if full else 0)
        b.node(b.rng.choice(GENERAL.split()), running)
    for bundle, per_node in zip(work, (3, 1, 1), strict=True):
        b.tasks(nodes * per_node, bundle)


def ladder_requests(b: Builder, requests: int) -> None:
    b.offer(GENERAL)
    cuts = sorted(b.rng.sample(range(1, 100), 3))
    work = [shape(1), shape(0.5, 1), shape(1, 5), shape(2, 3)]
    for bundle, low, high in zip(work, [0, *cuts], [*cuts, 100], strict=True):
        b.tasks(requests * (high - low) // 100, bundle)


def ladder_shapes(b: Builder, shapes: int) -> None:
    """Two thousand requests, split over more and more distinct shapes."""
    b.offer(MIXED)
    grid = [(cpu, quarter / 4) for cpu in (0.5, 1, 2, 3, 4, 6, 8) for quarter in range(1, 161)]
    for index, (cpu, gib) in enumerate(b.rng.sample(grid, shapes)):
        b.tasks(2000 // shapes, shape(cpu, gib, gpu=int(index % 10 == 0)))


def gangs_at_maximum(b: Builder, gangs: int = 1000) -> None:
    """Placement groups that all differ, and about twice as many as ``max_workers`` has room for."""
    b.offer(MIXED)
    b.max_workers = gangs // 12
    for index in range(gangs):
        cpu, gib = b.rng.choice([0.5, 1, 2, 4]), b.rng.randint(100, 1000) / 100
        worker = shape(cpu, gib, gpu=int(index % 5 == 0))
        b.gang("PACK", [shape(1)] + [worker] * b.rng.randint(1, 4))


CASES: dict[str, Callable[[Builder], None]] = {
    "cpu_uniform": cpu_uniform,
    "small_burst": small_burst,
    "data_cpu_gpu": data_cpu_gpu,
    "memory_heavy": memory_heavy,
    "fractional_gpu": fractional_gpu,
    "fractional_gpu_uneven": partial(fractional_gpu, fractions=(0.6, 0.4)),
    "tune_pack": tune_pack,
    "train_spread": train_spread,
    "llm_strict_pack": llm_strict_pack,
    "label_selectors": label_selectors,
    "tight_limits": tight_limits,
    "quota_spill": quota_spill,
    "partly_used": partly_used,
    "everything": everything,
    **{f"nodes_{n}": partial(ladder_nodes, nodes=n) for n in (100, 1000, 10_000)},
    **{f"requests_{10**e}": partial(ladder_requests, requests=10**e) for e in (3, 4, 5, 6)},
    **{f"shapes_{n}": partial(ladder_shapes, shapes=n) for n in (10, 200, 1000)},
    "gangs_1000": partial(tune_pack, trials=1000),
    "gangs_at_maximum": gangs_at_maximum,
}
FAMILIES = list(CASES)[:14]


def build(name: str, seed: int) -> Builder:
    # The rungs of a ladder share one random stream, so they differ mainly in size.
    builder = Builder(random.Random(f"{seed}/{name.rstrip('0123456789')}"))
    CASES[name](builder)
    return builder
