"""Infers jobs from samples. Ray reports only each node's use and the length of each queue.

A longer queue is arrivals. More use on a node is starts, of the oldest work that waited. Less use
is ends. A queue that shrinks with no more use anywhere is work that took the place of work that
ended; or, if none of its shape runs, work that was withdrawn.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

from heliostat.errors import LimitExceededError
from heliostat.model.demand import Bundle, PlacementGroup, Strategy
from heliostat.model.resources import Resources, Shape, to_shape, total
from heliostat_sim.ray.jobs import JobKind, Work
from heliostat_sim.workloads.workload import MAX_JOBS

# Work that has started may still be reported as waiting for this long.
LAG_S = 3.0
# How many of the latest shapes are tried on use that no queue explains.
SHAPES_TRIED = 32

_HOLDER = Bundle(())


@dataclass(eq=False, slots=True)
class Guess:
    work: Work
    submit_s: float
    start_s: float | None = None
    end_s: float | None = None
    node: str = ""


@dataclass(slots=True)
class _Line:
    """All that is known of one bundle."""

    work: Work
    reported: int = 0
    waiting: deque[Guess] = field(default_factory=deque)
    running: OrderedDict[Guess, None] = field(default_factory=OrderedDict)
    unreported_s: deque[float] = field(default_factory=deque)
    """The times of starts that the queue's length does not show yet."""
    last_ran_s: float = -math.inf
    vanished: deque[Guess] = field(default_factory=deque)
    """It left the queue, and may yet show on a node."""


class Inference:
    def __init__(self) -> None:
        self.guesses: list[Guess] = []
        self._now_s = self._before_s = 0.0
        self._lines: OrderedDict[Bundle, _Line] = OrderedDict()
        """The most recently reported last."""
        self._queued: dict[Bundle, _Line] = {}
        self._on_node: dict[str, list[Guess]] = {}
        self._groups: dict[str, Guess] = {}
        self._ended_groups: dict[str, Guess] = {}

    def note_work(
        self,
        now_s: float,
        requests: Mapping[Bundle, int],
        changed: Mapping[str, tuple[Resources, bool]],
    ) -> None:
        """`changed` has, by node, what is now in use and whether something unseen keeps it busy."""
        self._before_s, self._now_s = self._now_s, now_s
        for bundle in requests:
            self._queued[bundle] = self._line(bundle)
            self._lines.move_to_end(bundle)
        for bundle, line in self._queued.items():
            self._note_queue(line, requests.get(bundle, 0))
        for node, (used, held) in changed.items():
            self._note_use(node, used, held)
        for bundle, line in list(self._queued.items()):
            self._settle(line)
            if not (line.reported or line.unreported_s):
                del self._queued[bundle]

    def note_groups(
        self, waiting: Mapping[str, PlacementGroup], placed: Mapping[str, Mapping[int, Bundle]]
    ) -> None:
        for name in [name for name in self._groups if name not in waiting and name not in placed]:
            ended = self._ended_groups[name] = self._groups.pop(name)
            ended.end_s = self._now_s
        # A group leaves the GCS's queue a moment before its nodes show it.
        for name in [name for name in placed if name in self._ended_groups]:
            if (ended := self._ended_groups.pop(name)).start_s is None:
                self._groups[name], ended.end_s = ended, None
        for name, gang in waiting.items():
            if name not in self._groups:
                bundles = (*placed.get(name, {}).values(), *gang.bundles)
                work = Work(
                    bundles, kind=JobKind.GROUP, strategy=gang.strategy, locality=gang.locality
                )
                self._groups[name] = self._new(work)
        for name, parts in placed.items():
            group = self._groups.get(name)
            # Nodes report their bundles one by one.
            if group is None or len(parts) > len(group.work.bundles):
                work = Work(tuple(parts.values()), kind=JobKind.GROUP, strategy=Strategy.PACK)
                group = self._groups[name] = group or self._new(work)
                group.work = replace(group.work, bundles=work.bundles)
            if group.start_s is None and name not in waiting:
                group.start_s = self._now_s

    def _note_queue(self, line: _Line, count: int) -> None:
        line.reported, starts_s = count, line.unreported_s
        while starts_s and starts_s[0] < self._now_s - LAG_S:
            # The queue never got shorter, so other work joined it as this left.
            line.waiting.append(self._new(line.work))
            line.waiting[-1].submit_s = starts_s.popleft()
        while starts_s and count < len(line.waiting) + len(starts_s):
            starts_s.popleft()
        arrivals = count - len(line.waiting) - len(starts_s)
        self._check_room(arrivals)
        line.waiting.extend(self._new(line.work) for _ in range(arrivals))

    def _note_use(self, node: str, used: Resources, held: bool) -> None:
        jobs = self._on_node.setdefault(node, [])
        known = total(dict(_shape(job)) for job in jobs)
        excess = {name: n - used.get(name, 0) for name, n in known.items() if n > used.get(name, 0)}
        for job in list(jobs):
            if _take(excess, _shape(job)) if _shape(job) else not held:
                self._end(job)
        for job in list(jobs) if any(excess.values()) else ():
            self._split(job, excess)
        known = total(dict(_shape(job)) for job in jobs)
        extra = {name: units - known.get(name, 0) for name, units in used.items()}
        if any(extra.values()):
            self._explain(node, extra)
        if held and not jobs:
            self._start(self._line(_HOLDER), node)

    def _split(self, job: Guess, excess: dict[str, int]) -> None:
        """Less has ended than any one job holds, so this one was really two."""
        shape = dict(_shape(job))
        ended = to_shape({name: min(units, excess.get(name, 0)) for name, units in shape.items()})
        if _take(excess, ended):
            self._end(job)
            _take(shape, ended)
            selectors = job.work.bundles[0].selectors
            job.work = self._line(Bundle(ended, selectors)).work
            if rest := to_shape(shape):
                line = self._line(Bundle(rest, selectors))
                other = self._new(line.work)
                self._run(line, other, job.node)
                other.submit_s, other.start_s = job.submit_s, job.start_s

    def _explain(self, node: str, extra: dict[str, int]) -> None:
        # Shapes with more kinds of resource first, since the plainer ones fit into those.
        for bundle, line in sorted(self._queued.items(), key=lambda each: -len(each[0].shape)):
            while line.waiting and _take(extra, bundle.shape):
                self._start(line, node)
        recent = islice(reversed(self._lines.items()), SHAPES_TRIED)
        for bundle, line in sorted(recent, key=lambda each: -len(each[0].shape)):
            if copies := _exact_copies(extra, bundle.shape):
                self._check_room(copies)
                for _ in range(copies):
                    self._start(line, node)
                return
        if rest := to_shape(extra):
            self._start(self._line(Bundle(rest)), node)

    def _settle(self, line: _Line) -> None:
        while len(line.waiting) > line.reported:
            if line.running:
                ended = next(iter(line.running))
                self._end(ended)
                self._run(line, line.waiting.popleft(), ended.node)
            else:
                job = line.waiting.popleft()
                job.end_s = self._now_s
                if line.last_ran_s >= self._now_s - LAG_S:
                    job.start_s = max(self._before_s, self._now_s - LAG_S)
                line.vanished.append(job)

    def _start(self, line: _Line, node: str) -> None:
        while line.vanished:
            job = line.vanished.popleft()
            if (job.end_s or 0.0) >= self._now_s - LAG_S:
                job.end_s = None
                self._run(line, job, node)
                return
        if 0 < len(line.waiting) <= line.reported:
            line.unreported_s.append(self._now_s)
        self._run(line, line.waiting.popleft() if line.waiting else self._new(line.work), node)

    def _run(self, line: _Line, job: Guess, node: str) -> None:
        job.start_s, job.node = self._now_s, node
        line.running[job] = None
        self._on_node[node].append(job)

    def _end(self, job: Guess) -> None:
        line = self._lines[job.work.bundles[0]]
        job.end_s = line.last_ran_s = self._now_s
        del line.running[job]
        self._on_node[job.node].remove(job)

    def _line(self, bundle: Bundle) -> _Line:
        if bundle not in self._lines:
            kind = JobKind.TASK if bundle.shape else JobKind.ACTOR
            self._lines[bundle] = _Line(Work((bundle,), kind=kind))
        return self._lines[bundle]

    def _new(self, work: Work) -> Guess:
        self._check_room(1)
        self.guesses.append(Guess(work, self._now_s))
        return self.guesses[-1]

    def _check_room(self, jobs: int) -> None:
        if len(self.guesses) + jobs > MAX_JOBS:
            raise LimitExceededError(f"it holds more than {MAX_JOBS:,} jobs")


def _shape(job: Guess) -> Shape:
    return job.work.bundles[0].shape


def _take(amounts: dict[str, int], shape: Shape) -> bool:
    if not shape or any(amounts.get(name, 0) < units for name, units in shape):
        return False
    for name, units in shape:
        amounts[name] -= units
    return True


def _exact_copies(amounts: Resources, shape: Iterable[tuple[str, int]]) -> int:
    wanted = dict(shape)
    copies = min((amounts.get(name, 0) // units for name, units in wanted.items()), default=0)
    return copies if all(n == copies * wanted.get(name, 0) for name, n in amounts.items()) else 0
