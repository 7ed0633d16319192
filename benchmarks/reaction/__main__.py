"""Measure the time from task submit to the provider call, on real Ray.

Each autoscaler gets a private head with Ray's default timings. A sample is one task that needs one
new node, submitted at a random phase of the autoscaler's loop and of the GCS's load pull. "Own"
time starts when the demand can first be read from the GCS. The provider calls are real, but the
nodes are kept from joining, as if they were machines that take minutes to start.

The GCS asks the nodes for their pending work only once a second, which delays every autoscaler. To
leave that out of the own time, a separate program reads the GCS every 5 ms, and the time counts
from its last read that did not yet list the task.
"""

import argparse
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

from benchmarks import report
from benchmarks.reaction.sampling import Sample, draw_phases, take_samples
from benchmarks.rig import command
from benchmarks.rig.contenders import (
    FOUR_PROCESSES,
    ONE_PROCESS,
    STOCK_DEFAULT,
    STOCK_FASTEST,
    Contender,
    Heliostat,
)

CONTENDERS = (ONE_PROCESS, FOUR_PROCESSES, STOCK_DEFAULT, STOCK_FASTEST)
MAX_PERCENT_OF_DEFAULT = 20
MAX_OWN_MS = 200

Results = Mapping[Contender, Sequence[Sample]]


def results_table(results: Results) -> str:
    header = ["Autoscaler", "n", "Total mean", "median", "max", "Own mean", "median", "max"]
    rows = (
        [
            contender.title,
            str(len(samples)),
            *_summary([sample.total_s for sample in samples]),
            *_summary([sample.own_s for sample in samples]),
        ]
        for contender, samples in results.items()
    )
    return report.table(header, rows)


def _summary(times_s: Sequence[float]) -> list[str]:
    figures_s = statistics.mean(times_s), statistics.median(times_s), max(times_s)
    return [f"{figure_s * 1000:.0f} ms" for figure_s in figures_s]


def judge(results: Results) -> Iterator[report.Verdict]:
    mean_s = {each: statistics.mean(s.total_s for s in results[each]) for each in results}
    for contender, samples in results.items():
        if not isinstance(contender, Heliostat):
            continue
        if STOCK_DEFAULT in results:
            percent = 100 * mean_s[contender] / mean_s[STOCK_DEFAULT]
            measure = "mean total, as a share of Ray's at its default,"
            yield report.Verdict(contender.title, measure, percent, MAX_PERCENT_OF_DEFAULT, "%")
        own_ms = 1000 * statistics.mean(sample.own_s for sample in samples)
        yield report.Verdict(contender.title, "mean own time", own_ms, MAX_OWN_MS, " ms")


def measure(options: argparse.Namespace) -> None:
    setting = report.setting()
    phases = draw_phases(options.samples, options.seed)
    results = {each: take_samples(each, phases) for each in CONTENDERS if each.key in options.only}
    verdicts = list(judge(results))
    parts = results_table(results), f"{setting} Seed {options.seed}.", report.verdict_list(verdicts)
    print("\n\n".join(parts))
    document = {
        "setting": setting,
        "seed": options.seed,
        "samples": {each.key: list(map(asdict, samples)) for each, samples in results.items()},
        "verdicts": [verdict.as_json() for verdict in verdicts],
    }
    command.write_json(options.json, document)


def main() -> None:
    parser = command.parser_for("reaction", __doc__, CONTENDERS)
    parser.add_argument(
        "--samples", type=command.positive, default=20, help="per autoscaler (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the phases (default: %(default)s)")
    command.run(lambda: measure(parser.parse_args()))


if __name__ == "__main__":
    main()
