"""Run many seeds of the fault simulation, or replay one.

The state, instances and autoscaler services' own code runs in virtual time, with real journals,
against the simulator's model of Ray and of a provider. A seed is a small cluster with short
timeouts, under about half a minute of faults, and then left to settle. Two seeds in five also
learn, launch ahead and consolidate. Each `check_*.py` holds an invariant.

The checks allow four things, each up to a ceiling in `coverage.py`:

- An eviction ends work, after the deadline that Ray was given.
- An overdue node joins between the last read of the GCS and its deletion.
- A purchase is made again, because someone undid it before Heliostat could see it.
- Two Heliostats hold the claim for a moment, because the GCS has just lost its keys.

It does not cover gRPC itself, the real providers, large clusters or clocks that jump. No seed waits
long enough to close a node at a maximum, so only a scripted scene does that. Forecasts come only
from a history that is stored beforehand.
"""

import argparse
import gc
import sys
import time
from collections import Counter

from tests.faults.coverage import above_ceiling, never_happened
from tests.faults.world import run_seed


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.faults",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--seeds", type=_positive, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--replay", type=int, metavar="SEED", help="print one seed's trace")
    options = parser.parse_args()
    if options.replay is None:
        return run(range(options.first, options.first + options.seeds))
    trace = run_seed(options.replay, keep_lines=True)
    print(*trace.lines, sep="\n")
    return bool(trace.violations)


def run(seeds):
    # The collector otherwise takes a tenth of the time.
    gc.freeze()
    gc.set_threshold(50_000)
    counts, failed, simulated_s = Counter(), 0, 0.0
    for done, seed in enumerate(seeds, start=1):
        trace = run_seed(seed)
        counts += trace.counts
        simulated_s += trace.length_s
        for invariant, message in trace.violations[:1]:
            failed += 1
            print(f"seed {seed}: {invariant}: {message}", flush=True)
        if done % 1000 == 0:
            print(f"{done:,} of {len(seeds):,} seeds", file=sys.stderr, flush=True)
    for name, count in sorted(counts.items()):
        print(f"{count:>9,}  {name}")
    for name in (missing := never_happened(counts, len(seeds))):
        print(f"never happened: {name}")
    for line in (excess := above_ceiling(counts, len(seeds))):
        print(f"too often: {line}")
    print(
        f"{failed:,} of {len(seeds):,} seeds failed, in {simulated_s / 3600:,.1f} simulated hours "
        f"and {time.process_time() / len(seeds):.2f} s of CPU each"
    )
    if failed:
        print('To see one: make faults ARGS="--replay SEED"')
    return bool(failed or missing or excess)


def _positive(text):
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


sys.exit(main())
