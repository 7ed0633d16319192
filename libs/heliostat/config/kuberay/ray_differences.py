"""Where the autoscaler of Ray 2.61 reads a sound group otherwise. It is only ever reported.

The core never imports Ray, so its rules are restated here, and a differential test holds them to
the installed Ray.
"""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from heliostat.config.diagnostics import Declared, Diagnostic, DiagnosticCode, Difference
from heliostat.config.kuberay import tpu
from heliostat.config.kuberay.quantity import parse_quantity
from heliostat.config.kuberay.resources import FLAGS, TPU_KEY
from heliostat.config.kuberay.schema import GroupSpec, WorkerGroup
from heliostat.config.parsing.document import Document, FieldError
from heliostat.config.resource_mistakes import DeclaredAmount
from heliostat.model.spec import NodeType

RAY_FAILS = "Ray's autoscaler fails on this cluster"


def differences_from_ray(
    part: Document,
    group: GroupSpec,
    ours: NodeType,
    declared: Declared,
    amounts: Mapping[str, DeclaredAmount],
) -> Iterator[Diagnostic]:
    def differs(at: Document, difference: Difference, why: str) -> Diagnostic:
        key, rays, own = ("absent" if each is None else each for each in difference)
        message = f"{key} is {rays} for Ray's autoscaler and {own} here, {why}"
        note = Diagnostic.at(at, DiagnosticCode.RAY_DIFFERS, message, ours.name)
        return replace(note, difference=difference)

    try:
        rays = _resources(part, group)
    except FieldError as error:
        yield Diagnostic.at(
            error.at, DiagnosticCode.RAY_FAILS, f"{RAY_FAILS}: {error.cause}", ours.name
        )
        return
    selectors = part.part("template", "spec", "nodeSelector")
    for name in sorted(rays.keys() | declared.resources.keys()):
        difference = Difference(f"resources.{name}", rays.get(name), declared.resources.get(name))
        if difference.ray != difference.heliostat:
            at = amounts[name].origin if name in amounts else part
            at = part.part("resources", name) if name in group.resources else at
            yield differs(at, difference, "as the pod gets it")
        elif name in ours.first_host_resources:
            difference = Difference(f"other_hosts.{name}", rays[name], None)
            yield differs(selectors, difference, "since only a replica's first host has it")
    for key in ours.labels.keys() - group.labels.keys():
        difference = Difference(f"labels.{key}", None, ours.labels[key])
        yield differs(part, difference, "since a node with that accelerator has the label")
    if isinstance(group, WorkerGroup):
        for key, replicas, own in (
            ("min_workers", group.min_replicas, ours.min_workers),
            ("max_workers", group.max_replicas, ours.max_workers),
        ):
            if (hosts := replicas * group.num_of_hosts) != own:
                yield differs(part, Difference(key, hosts, own), "since it is suspended")


def _resources(part: Document, group: GroupSpec) -> dict[str, int]:
    params = group.ray_start_params
    found = {name: _rounded_up(text) for name, text in group.resources.items()}
    if not found and "resources" in params:
        found = _custom(part.part("rayStartParams", "resources"), params["resources"])
    for name, flag in FLAGS.items():
        if name not in found and flag in params:
            try:
                found[name] = int(params[flag])
            except ValueError:
                raise part.error("it takes no quotes here", "rayStartParams", flag) from None
            if found[name] < 0:
                raise part.error("it reads this negative number", "rayStartParams", flag)
    given = group.container.resources
    for key, text in [*sorted(given.limits.items()), *sorted(given.requests.items())]:
        amount = _rounded_up(text)
        if key in ("cpu", "memory"):
            found.setdefault("CPU" if key == "cpu" else key, amount)
        elif amount and (key == TPU_KEY or key.endswith("gpu")):
            found.setdefault("TPU" if key == TPU_KEY else "GPU", amount)
    if "CPU" not in found:
        raise part.error("it finds no CPU count, since it knows only the spelling CPU", "resources")
    selectors = group.template.spec.node_selector
    if "TPU" in found and selectors.get(tpu.ACCELERATOR_SELECTOR) in tpu.GENERATIONS:
        if head := tpu.head_resource(selectors):
            found.setdefault(head, 1)
        elif selectors.get(tpu.TOPOLOGY_SELECTOR):
            raise part.error("it cannot read the topology", "template", "spec", "nodeSelector")
    return found


def _custom(param: Document, text: str) -> dict[str, int]:
    try:
        resources = json.loads(text[1:-1].replace("\\", ""))
    except (ValueError, RecursionError):
        resources = None
    if not isinstance(resources, dict):
        raise param.error("it needs a quote as the very first and the very last character")
    if not all(isinstance(amount, int) for amount in resources.values()):
        raise param.error("it takes only whole numbers here")
    return resources


def _rounded_up(text: str) -> int:
    return math.ceil(parse_quantity(text) or 0)
