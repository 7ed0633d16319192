"""The commands and config lines that carry out advice, for each kind of cluster.

Users choose the names of actors, node types and clusters, so each is quoted for where it goes.
"""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.holders import Holder, HolderKind
from heliostat.model.resources import UNIT, Resources
from heliostat.model.spec import ClusterSpec
from heliostat.model.write_status import Mode
from heliostat.providers import KUBERAY_PROVIDER
from heliostat.savings.inputs import SavingsInputs
from heliostat.savings.saving import Step, listed

# Linux refuses an argument of more than 128 KiB.
_MAX_PROGRAM_CHARS = 100_000
_PLAIN_YAML = re.compile(r"(?!(y|n|yes|no|on|off|true|false|null)$)[a-z][\w./-]*", re.A | re.I)

# Ray's Python API finds an actor only by its name. This is the call that `ray.kill` makes.
_KILL_BY_ID = (
    "from ray.core.generated import gcs_service_pb2 as p, gcs_service_pb2_grpc as g",
    "from ray._private.gcs_utils import create_gcs_channel",
    "gcs = g.ActorInfoGcsServiceStub(create_gcs_channel(ray.get_runtime_context().gcs_address))",
)
# By the time that the command is run, the name may be gone, or be that of a newer actor.
_KILL_BY_NAME = (
    "kill = lambda name, namespace, id: [ray.kill(a) for n in ray.util.list_named_actors(True) "
    "if n == dict(name=name, namespace=namespace) "
    "for a in [ray.get_actor(**n)] if a._actor_id.hex() == id]",
)
_NEEDED_FIRST = {
    "kill(": _KILL_BY_NAME,
    "gcs.": _KILL_BY_ID,
    "ray.util.": ("from ray.util.placement_group import PlacementGroup",),
}


def end_holders(inputs: SavingsInputs, holders: Iterable[Holder], purpose: str) -> Iterator[Step]:
    """For detached actors and placement groups."""
    address = "auto" if _is_kuberay(inputs.spec) else inputs.gcs_address or "auto"
    batches: list[list[str]] = [[]]
    length = 0
    for statement in dict.fromkeys(map(_ending, holders)):
        length += len(shlex.quote(statement)) + 2
        if length > _MAX_PROGRAM_CHARS and batches[-1]:
            batches.append([])
            length = len(shlex.quote(statement))
        batches[-1].append(statement)
    for batch in filter(None, batches):
        helpers = [
            line
            for start, lines in _NEEDED_FIRST.items()
            if any(each.startswith(start) for each in batch)
            for line in lines
        ]
        program = "; ".join(["import ray", f"ray.init({_python(address)})", *helpers, *batch])
        yield on_the_head(inputs, purpose, "python", "-c", program)


def _ending(holder: Holder) -> str:
    if holder.kind is HolderKind.PLACEMENT_GROUP:
        group = f"PlacementGroup(ray.PlacementGroupID(bytes.fromhex({_python(holder.id)})))"
        return f"ray.util.remove_placement_group({group})"
    if holder.name and holder.ray_namespace:
        name, namespace = _python(holder.name), _python(holder.ray_namespace)
        return f"kill({name}, {namespace}, {_python(holder.id)})"
    fields = f"actor_id=bytes.fromhex({_python(holder.id)}), force_kill=True, no_restart=True"
    return f"gcs.KillActorViaGcs(p.KillActorViaGcsRequest({fields}), timeout=30)"


def on_the_head(inputs: SavingsInputs, purpose: str, *words: str) -> Step:
    head = next((each.id for each in inputs.nodes.values() if each.is_head), "")
    if _is_kuberay(inputs.spec) and head:
        return Step(f"{purpose}:", _kubectl(inputs.spec, "exec", head, "--", *words))
    return Step(f"{purpose}. Run this on the head node:", shlex.join(words))


def set_minimum(spec: ClusterSpec, name: str, hosts: int) -> Iterator[Step]:
    if not _is_kuberay(spec):
        lines = f"available_node_types:\n  {_yaml(name)}:\n    min_workers: {hosts}"
        yield Step("Lower the minimum in the cluster's config file:", config=lines)
        return
    replicas = hosts // spec.hosts_per_replica(name)
    # A group that is set aside has a place in the manifest's list, and none in ours.
    if not spec.set_aside:
        index = [each for each in spec.node_types if each != spec.head_node_type].index(name)
        path = f"/spec/workerGroupSpecs/{index}"
        patch = [
            {"op": "test", "path": f"{path}/groupName", "value": name},
            {"op": "add", "path": f"{path}/minReplicas", "value": replicas},
        ]
        text = json.dumps(patch, separators=(",", ":"))
        command = _kubectl(spec, "patch", "raycluster", spec.name, "--type=json", "-p", text)
        yield Step("Lower the minimum of the running cluster:", command)
    lines = f"workerGroupSpecs:\n  - groupName: {_yaml(name)}\n    minReplicas: {replicas}"
    yield Step("Lower it in the manifest, so that the change lasts:", config=lines)


def set_policy(spec: ClusterSpec, purpose: str, lines: str) -> Step:
    own = "the annotation heliostat/policy" if _is_kuberay(spec) else "provider.heliostat"
    return Step(f"{purpose} in the policy ({own}, HELIOSTAT_POLICY or --policy):", config=lines)


def add_node_type(spec: ClusterSpec, like: str, size: Resources, most: int) -> Step:
    name, amounts = f"{like}-small", {key: units // UNIT for key, units in size.items()}
    if not _is_kuberay(spec):
        pairs = ", ".join(f"{_yaml(key)}: {amount}" for key, amount in amounts.items())
        lines = f"available_node_types:\n  {_yaml(name)}:\n    max_workers: {most}"
        lines += f"\n    resources: {{{pairs}}}"
        return Step(f"Copy node type {like}, and give the copy a machine of this size:", "", lines)
    limits = {
        "cpu": amounts.get("CPU"),
        "memory": f"{-(-amounts['memory'] // 2**20)}Mi" if "memory" in amounts else None,
        "nvidia.com/gpu": amounts.get("GPU"),
    }
    pairs = ", ".join(f"{key}: {amount}" for key, amount in limits.items() if amount)
    return Step(
        f"Copy group {like} as {name}, with maxReplicas {most} and these resources for its Ray "
        "container:",
        config=f"resources:\n  requests: {{{pairs}}}\n  limits: {{{pairs}}}",
    )


def delete_machines(spec: ClusterSpec, ids: Sequence[str]) -> Step:
    text = "If nothing that you need runs there, delete"
    if _is_kuberay(spec):
        return Step(f"{text} the pods:", _kubectl(spec, "delete", "pod", *ids))
    if spec.provider_type == "aws" and all(each.startswith("i-") for each in ids):
        command = shlex.join(["aws", "ec2", "terminate-instances", "--instance-ids", *ids])
        return Step(f"{text} the machines, with the cluster's AWS region set:", command)
    return Step(f"{text} {listed(ids, 100)} at the provider.")


def shut_down(hosts: Sequence[str]) -> Step:
    return Step(f"Shut down the machines at {listed(hosts, 100)}, in the way they were started.")


def shrink_pools(inputs: SavingsInputs, nodes: Iterable[ClusterNode]) -> Step:
    present = Counter(x.node_type for x in inputs.view.fleet.instances.values() if not x.is_head)
    words = ["heliostat", "cluster", "update", inputs.spec.name]
    for pool, count in sorted(Counter(each.node_type for each in nodes).items()):
        is_heads = pool == inputs.spec.head_node_type
        words += ["--count", f"{pool}={max(present[pool] - count, not is_heads)}"]
    return Step(
        f"{inputs.spec.traits.title} chooses which machines a shrink removes. When the whole pool "
        "is idle and no job is about to start, run this with your --project and --location:",
        shlex.join(words),
    )


def let_nodes_go(inputs: SavingsInputs, nodes: Sequence[ClusterNode]) -> Iterator[Step]:
    """What else it takes for nodes to be removed once they are idle. Usually nothing."""
    spec, standing = inputs.spec, inputs.standing
    if standing.mode is Mode.SHADOW or spec.read_only:
        return
    if standing.pause and standing.pause.end_s is None:
        yield Step("End the pause:", "heliostat resume")
    if not spec.may_remove_nodes:
        yield shrink_pools(inputs, nodes)
    elif standing.mode is Mode.SCALE_UP_ONLY:
        yield Step("Let Heliostat remove idle nodes: start it with --mode active.")
    else:
        for key in ("max_concurrent_drains", "max_removals_per_minute"):
            if getattr(spec.policy, key) == 0:
                yield set_policy(spec, "Let Heliostat remove idle nodes", f"{key}: 1")


def label_selector(key: str, value: str) -> str:
    return f"label_selector={{{_python(key)}: {_python(value)}}}"


def head_variable(spec: ClusterSpec, name: str) -> tuple[str, str]:
    """Where and how to set an environment variable to 1 for Ray on the head."""
    if _is_kuberay(spec):
        return "the head group's Ray container", f'env:\n  - {{name: {name}, value: "1"}}'
    return "head_start_ray_commands, before `ray start`", f"export {name}=1"


def _is_kuberay(spec: ClusterSpec) -> bool:
    return spec.provider_type == KUBERAY_PROVIDER


def _kubectl(spec: ClusterSpec, *words: str) -> str:
    return shlex.join(["kubectl", *(("-n", spec.namespace) if spec.namespace else ()), *words])


def _python(text: str) -> str:
    """A string literal in ASCII and double quotes, which also suits a shell's single quotes."""
    escaped = text.encode("unicode_escape").decode()
    return '"' + escaped.replace('"', r"\x22").replace("'", r"\x27") + '"'


def _yaml(text: str) -> str:
    # YAML's double quotes have all the escapes that `_python` writes.
    return text if _PLAIN_YAML.fullmatch(text) else _python(text)
