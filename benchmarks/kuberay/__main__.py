"""Measure the KubeRay sidecar on a large RayCluster, beside Ray's own KubeRay provider.

etcd and the API server are real; the operator, the kubelets and the GCS are simulated. Heliostat
is its whole process tree, started by the operator's command line under the default Role. Ray's
figures are of its provider alone, without the rest of its autoscaler. A MB is a million bytes.

The API server's watch cache is off, and its audit log counts the requests. The sidecar has no CPU
or memory limit. The GCS lists tasks for all the nodes at once. Their pods, of 6.8 kB each, are then
created, and join as busy nodes. Peak RSS adds up each process's high-water mark, and PSS is sampled
every 50 ms. It needs conda-forge's `etcd` and `kubernetes-server`, and KubeRay's RayCluster CRD.
"""

import argparse
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks import report
from benchmarks.kuberay import phases
from benchmarks.kuberay.stage import staged
from benchmarks.rig import command
from tests.kubernetes.api_server import CRD

MAX_MEMORY_MB = 300
TITLES = {
    "burst": "burst, until every node has joined",
    "steady": "steady",
    "start": "start with every pod there",
    "sync": "one sync",
}


def row(who: str, name: str, phase: phases.Phase) -> list[str]:
    usage = phase.usage
    return [
        f"{who}: {TITLES[name]}",
        f"{usage.wall_s:.1f} s",
        f"{usage.peak_rss_mb:.0f} MB",
        f"{usage.peak_pss_mb:.0f} MB",
        f"{usage.cpu_s:.2f} s ({usage.cpu_percent:.1f}%)",
        ", ".join(f"{count} {verb}" for verb, count in sorted(phase.requests.items())),
    ]


def judge(ours: dict[str, phases.Phase], burst: phases.Burst, nodes: int) -> list[report.Verdict]:
    rss_mb = max(phase.usage.peak_rss_mb for phase in ours.values())
    subject = f"A burst of {nodes:,} nodes"
    return [
        report.Verdict("The sidecar", "peak RSS", rss_mb, MAX_MEMORY_MB, " MB"),
        report.Verdict(subject, "the number of rounds that launch", burst.launching_rounds, 1, ""),
        report.Verdict(subject, "the number of patches", burst.patches, 1, ""),
        report.Verdict(subject, "the number of replicas", burst.replicas, nodes, ""),
    ]


def measure(options: argparse.Namespace) -> None:
    setting, nodes = report.setting(), options.nodes
    with staged(options.crd, nodes) as stage:
        command.progress(f"Heliostat: a burst of {nodes:,} nodes, a steady window, a new start")
        ours, burst = phases.heliostat(stage, nodes, options.window)
        command.progress("Ray's provider, on the same pods")
        theirs = phases.ray_provider(stage, nodes, options.window)
        pod_bytes = stage.mean_pod_bytes()
    results = {"Heliostat": ours, "Ray's provider": theirs}
    verdicts = judge(ours, burst, nodes)
    table = report.table(
        ["Phase", "Time", "Peak RSS", "Peak PSS", "CPU (of one core)", "API requests"],
        (row(who, *named) for who, each in results.items() for named in each.items()),
    )
    notes = (
        f"The burst's last patch was answered {1000 * burst.to_last_patch_s:,.0f} ms after the GCS "
        f"had the demand. A pod is {pod_bytes / 1000:.1f} kB of JSON. {setting}"
    )
    print("\n\n".join([table, notes, report.verdict_list(verdicts)]))
    document = {
        "setting": setting,
        "pod_bytes": pod_bytes,
        "burst": asdict(burst),
        "heliostat": {name: asdict(phase) for name, phase in ours.items()},
        "ray_provider": {name: asdict(phase) for name, phase in theirs.items()},
        "verdicts": [verdict.as_json() for verdict in verdicts],
    }
    command.write_json(options.json, document)


def main() -> None:
    parser = command.parser_for("kuberay", __doc__, ())
    parser.add_argument(
        "--nodes", type=command.positive, default=1000, help="the burst's size (default: 1000)"
    )
    parser.add_argument(
        "--window",
        type=command.positive,
        default=30,
        metavar="SECONDS",
        help="the length of the steady phases (default: 30)",
    )
    parser.add_argument("--crd", type=Path, default=CRD, metavar="FILE", help="the RayCluster CRD")
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("only Linux reports PSS")
    if not options.crd.is_file():
        parser.error(f"--crd must name KubeRay's {CRD.name}; there is no {options.crd}")
    command.run(lambda: measure(options))


if __name__ == "__main__":
    main()
