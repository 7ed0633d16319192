"""Vertex AI's stock Ray images."""

import re
from typing import NamedTuple

from heliostat_instances.providers.vertex.spec.offers import DEFAULT_RAY, PYTHONS_BY_RAY

_REGISTRIES = ("us", "europe", "asia")
_STOCK = re.compile(
    r"[a-z]+-docker\.pkg\.dev/vertex-ai/training/ray-[cg]pu\.(\d+)-(\d+)\.py(\d)(\d+)([:@].+)?"
)


class Versions(NamedTuple):
    ray: str
    python: str


DEFAULT_VERSIONS = Versions(DEFAULT_RAY, PYTHONS_BY_RAY[DEFAULT_RAY][0])


def stock_image(location: str, versions: Versions, accelerator_type: str) -> str:
    continent = location.partition("-")[0]
    registry = continent if continent in _REGISTRIES else _REGISTRIES[0]
    # CUDA is of no use to a TPU.
    kind = "gpu" if accelerator_type and not accelerator_type.startswith("TPU") else "cpu"
    ray, python = versions.ray.replace(".", "-"), versions.python.replace(".", "")
    return f"{registry}-docker.pkg.dev/vertex-ai/training/ray-{kind}.{ray}.py{python}:latest"


def versions_of(image: str) -> Versions | None:
    """None for a custom image."""
    found = _STOCK.fullmatch(image)
    return Versions(f"{found[1]}.{found[2]}", f"{found[3]}.{found[4]}") if found else None
