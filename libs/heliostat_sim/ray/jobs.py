"""What users ask Ray to run, and what became of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from heliostat.model.demand import Bundle, Locality, Strategy


class JobKind(Enum):
    TASK = auto()
    """If its node is lost, it starts again from the beginning."""
    ACTOR = auto()
    """If its node is lost, it is restarted and runs for the time that it had left."""
    GROUP = auto()
    """A placement group. Its time runs only while every bundle is placed."""
    REPLICA = auto()
    """An actor of Ray Serve. On a draining node, it serves until its successor has started."""


@dataclass(frozen=True, slots=True)
class Work:
    bundles: tuple[Bundle, ...]
    """Exactly one, except for a group. An empty shape reserves nothing but keeps a node busy."""
    duration_s: float = math.inf
    """Running time. Infinite work runs until `ModelRay.end`."""
    kind: JobKind = JobKind.TASK
    strategy: Strategy = Strategy.PACK
    locality: Locality | None = None
    objects_s: float = 0.0
    """For how long after it finishes its results keep its nodes from being idle."""
    name: str = ""


@dataclass(eq=False, slots=True)
class Job:
    """One submitted `Work`. `ModelRay` keeps it up to date; others only read it."""

    number: int
    work: Work
    submit_s: float
    left_s: float
    on_end: Callable[["Job"], object] | None = None
    start_s: float | None = None
    """When it first ran."""
    end_s: float | None = None
    waiting_since_s: float | None = None
    running_since_s: float | None = None
    earlier_waits_s: float = 0.0
    interruptions: int = 0
    lost_s: float = 0.0
    """Running time that had to be repeated."""
    instances: dict[int, str] = field(default_factory=dict)
    """The instance that holds each placed bundle, by the bundle's index."""
    succeeds: "Job | None" = None
    """The Serve replica that this one is started to replace. Only the scheduler has such jobs."""

    @property
    def is_running(self) -> bool:
        return self.running_since_s is not None

    @property
    def is_waiting(self) -> bool:
        return self.waiting_since_s is not None

    @property
    def group_id(self) -> str:
        """The `Gang.id` of a placement group."""
        return f"{self.number:036x}"

    def waited_s(self, now_s: float) -> float:
        """All of its time in the queue, after interruptions too."""
        since_s = self.waiting_since_s
        return self.earlier_waits_s + (0.0 if since_s is None else now_s - since_s)
