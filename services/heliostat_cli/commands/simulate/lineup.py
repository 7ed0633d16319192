"""Which runs `heliostat simulate` makes, and what the reports call them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from enum import StrEnum
from itertools import product
from pathlib import Path
from typing import NamedTuple

from heliostat.errors import InvalidInputError
from heliostat.model.prices import prices_of
from heliostat.model.spec import ClusterSpec, Policy


class Autoscaler(StrEnum):
    HELIOSTAT = "heliostat"
    RAY = "ray"


class Run(NamedTuple):
    label: str
    """No other run has it."""
    config: str
    autoscaler: Autoscaler
    spec: ClusterSpec
    ray_label: str = ""
    """That of Ray's run on the same config at the same prices."""


def heliostat_runs(
    configs: Sequence[Path], policies: Sequence[Path], specs: Sequence[ClusterSpec]
) -> list[Run]:
    """`specs` has each config with each policy. Runs get the shortest names that differ."""
    labels = _short_names(configs)
    if len(policies) > 1:
        pairs = product(labels, _short_names(policies))
        labels = [" + ".join(pair) if len(configs) > 1 else pair[1] for pair in pairs]
    named = zip(_numbered(labels), specs, strict=True)
    return [Run(label, label, Autoscaler.HELIOSTAT, spec) for label, spec in named]


def with_ray_runs(runs: Sequence[Run], configs: Sequence[Path]) -> list[Run]:
    """Ray runs once for each config, or with each policy where those make a difference to it."""
    from heliostat_sim.ray_autoscaler.config import ray_config

    ours, rays, per_config = [], [], len(runs) // len(configs)
    for index, name in enumerate(_numbered(_short_names(configs))):
        group = runs[index * per_config : (index + 1) * per_config]
        is_shared = all(_for_ray(run.spec) == _for_ray(group[0].spec) for run in group)
        for run in group:
            try:
                ray_config(run.spec)
            except InvalidInputError as error:
                raise InvalidInputError(f"--against-ray: {configs[index]}: {error}") from error
            config = name if is_shared else run.config
            ray_label = "Ray" if is_shared and len(configs) == 1 else f"Ray ({config})"
            label = "Heliostat" if len(runs) == 1 else f"Heliostat ({run.config})"
            ours.append(run._replace(label=label, ray_label=ray_label))
            if run is group[0] or not is_shared:
                rays.append(Run(ray_label, config, Autoscaler.RAY, run.spec))
    return ours + rays


def _for_ray(spec: ClusterSpec) -> object:
    """All that decides what Ray's autoscaler does and is billed."""
    return replace(spec, policy=Policy()), prices_of(spec).per_host


def _short_names(paths: Sequence[Path]) -> list[str]:
    stems = [path.stem for path in paths]
    return stems if len(set(stems)) == len(set(paths)) else list(map(str, paths))


def _numbered(labels: Iterable[str]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for label in labels:
        seen[label] += 1
        yield label if seen[label] == 1 else f"{label} ({seen[label]})"
