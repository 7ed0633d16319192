"""The part of a snapshot that comes from the GCS's list of actors, which is read on demand."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from heliostat.model.demand import Bundle
from heliostat.model.resources import Resources
from heliostat.model.snapshot import Snapshot


@dataclass(frozen=True, slots=True)
class ActorList:
    """`Snapshot` describes the fields. With the defaults, nothing is known."""

    nodes_with_actors: frozenset[str] | None = None
    serve_replicas: Mapping[str, tuple[Bundle, ...]] = field(default_factory=dict)
    use_besides_serve: Mapping[str, Resources] = field(default_factory=dict)
    nodes_with_owners: frozenset[str] = frozenset()
    is_late: bool = False
    time_s: float = math.inf
    problem: str = ""
    wait_s: float = 0.0
    is_incomplete: bool = False
    """It counts as failed, but `nodes_with_owners` has every driver."""

    def added_to(self, snapshot: Snapshot) -> Snapshot:
        return replace(
            snapshot,
            nodes_with_actors=self.nodes_with_actors,
            nodes_with_owners=self.nodes_with_owners,
            serve_replicas=self.serve_replicas,
            use_besides_serve=self.use_besides_serve,
            actor_list_is_late=self.is_late,
            actor_list_time_s=self.time_s,
            actor_list_problem=self.problem,
            actor_list_wait_s=self.wait_s,
        )
