"""A sample of each kind of file, and a reader that gives what the file means as plain values."""

from dataclasses import replace
from typing import Any, NamedTuple

from heliostat.config.loading import load_config
from heliostat.config.parsing.document import Document, read_text
from heliostat.config.snapshot_file import load_state
from heliostat_instances.providers.vertex.spec.reader import read_spec
from heliostat_llm.lookups import LocalFiles
from heliostat_llm.serve_file import parse_serve_file
from heliostat_sim.workloads.file import load_workload
from tests.support.programs import ROOT

EXAMPLES = ROOT / "examples"
LAUNCHER = (EXAMPLES / "cluster.yaml").read_text()
POLICY = """\
prices: {small: 0.1, gpu: 1.2}
start_timeout_s: 600
max_concurrent_drains: 2
strict_priority: true
spare:
  - resources: {GPU: 1}
    count: 2
    labels: {team: Zürich 😀}
    days: mon-fri
    hours: 08:00-18:00
    time_zone: Europe/Berlin
"""


class Kind(NamedTuple):
    text: str
    read: Any
    is_yaml: bool = True


def _workload(path):
    workload = load_workload(path)
    return replace(workload, schedule=None, name=""), workload.schedule.args


def _serve(path):
    return parse_serve_file(read_text(path), str(path), LocalFiles(path.parent)).deployments


def _architecture(path):
    folder = path.parent / "model"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_bytes(path.read_bytes())
    return LocalFiles(folder, {"model": folder}).architecture("model", None)


def _example(name):
    return (EXAMPLES / name).read_text()


KINDS = {
    "launcher": Kind(LAUNCHER, lambda path: load_config(path).spec),
    "policy": Kind(POLICY, lambda path: load_config(EXAMPLES / "cluster.yaml", path).spec),
    "manifest": Kind(
        _example("kuberay/sidecar-raycluster.yaml"), lambda path: load_config(path).spec
    ),
    "workload": Kind(_example("workloads/training-gangs.yaml"), _workload),
    "serve": Kind(_example("llm/serve.yaml"), _serve),
    "rayservice": Kind(_example("llm/rayservice.yaml"), _serve),
    "vertex": Kind(
        _example("vertex/cluster.yaml"),
        lambda path: read_spec(Document.parse(read_text(path), str(path))).model_dump(),
    ),
    "state": Kind(_example("state.json"), lambda path: load_state(path, 0), is_yaml=False),
    "model": Kind('{\n"architectures": ["Llama"],\n"layers": 2\n}\n', _architecture, is_yaml=False),
}
