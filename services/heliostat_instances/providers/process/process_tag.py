"""The mark that makes a process part of an instance.

It is an environment variable, so every process of a node inherits it and it lasts exactly as long
as they do. Nodes outlive Heliostat, and so outlive upgrades: only ever add fields, with defaults.
"""

import json
from typing import NamedTuple, Self

MARKER_VARIABLE = "RAY_HELIOSTAT_INSTANCE"
RAYLET_PID_VARIABLE = "RAY_HELIOSTAT_RAYLET_PID"
"""The raylet's children inherit it too, but only for the raylet is it the process's own id."""


class ProcessTag(NamedTuple):
    cluster_key: str
    instance_id: str
    node_type: str
    create_time_s: float
    ip: str
    log_dir: str

    def encode(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def decode(cls, text: str) -> Self | None:
        try:
            fields = json.loads(text)
            marker = cls(**{name: fields[name] for name in cls._fields})
        except (ValueError, TypeError, KeyError):
            return None
        well_typed = all(isinstance(fields[n], kind) for n, kind in cls.__annotations__.items())
        return marker if well_typed else None
