"""Changes a group's `minReplicas` for a few seconds, and keeps the user's own value meanwhile.

The value is kept in an annotation that is written in the same patch, so a restart cannot lose it.
For example, `{"gpu": [2, 0]}` says that the user wrote 2 and that Heliostat has written 0.
"""

import copy
from collections.abc import Mapping
from typing import Any

import msgspec

ANNOTATION = "heliostat/changed-min-replicas"

Changes = dict[str, tuple[int, int]]


def as_the_user_wrote(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """The RayCluster without Heliostat's changes. A value that was edited since is the user's."""
    if ANNOTATION not in (stored["metadata"].get("annotations") or {}):
        return stored
    restored = copy.deepcopy(dict(stored))
    try:
        changes = msgspec.json.decode(
            restored["metadata"]["annotations"].pop(ANNOTATION), type=Changes
        )
    except msgspec.DecodeError:
        return restored
    for entry in restored["spec"].get("workerGroupSpecs") or ():
        own, written = changes.get(entry.get("groupName"), (None, None))
        if entry.get("minReplicas", 0) == written:
            entry["minReplicas"] = own
    return restored


def annotation_patch(annotations: Mapping[str, str], changes: Changes) -> list[dict[str, Any]]:
    """The operations of a JSON patch that make the annotation say `changes`."""
    text = msgspec.json.encode(changes).decode() if changes else None
    if text == annotations.get(ANNOTATION):
        return []
    parent = "/metadata/annotations"
    path = f"{parent}/{ANNOTATION.replace('/', '~1')}"
    if text is None:
        return [{"op": "remove", "path": path}]
    if annotations:
        return [{"op": "add", "path": path, "value": text}]
    # Annotations do not change the generation, so the patch's other tests would miss new ones.
    return [
        {"op": "test", "path": parent, "value": None},
        {"op": "add", "path": parent, "value": {ANNOTATION: text}},
    ]
