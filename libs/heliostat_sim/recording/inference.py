"""Infers tasks and actors from samples. Ray reports only each node's use and each queue's length.

A longer queue is arrivals, and a shorter one is starts. A start is matched with a rise in some
node's use at about that time. With no such rise, it took the place of work that ended; or, if no
node could have held it, it was withdrawn. A rise that no queue explains is work that never waited,
and a fall is ends. A sample is settled only `LAG_S` later, when the reports have caught up.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice

from heliostat.model.demand import Bundle
from heliostat.model.resources import Resources, to_shape
from heliostat_sim.ray.jobs import JobKind, Work
from heliostat_sim.recording.busy_nodes import BusyNodes
from heliostat_sim.recording.guesses import LAG_S, Guess, Guesses, take, take_overlap
from heliostat_sim.recording.running import Running

# How many of the latest shapes are tried on use that no queue explains.
SHAPES_TRIED = 32

_UNKNOWN_NODE = "?"

Loads = Mapping[str, tuple[Resources, bool]]
"""By node: what is in use, and whether something unseen keeps it busy."""


@dataclass(slots=True)
class _Step:
    """What changed at one sample."""

    time_s: float
    queued: Mapping[Bundle, int]
    loads: Loads
    left: dict[Bundle, deque[Guess]] = field(default_factory=dict)
    """Jobs that left their queue, and are not yet matched with a rise."""
    rises: dict[str, dict[str, int]] = field(default_factory=dict)
    """By node, less what has been matched."""
    falls: dict[str, dict[str, int]] = field(default_factory=dict)
    starts: list[tuple[Guess, str]] = field(default_factory=list)


class Inference:
    def __init__(self, guesses: Guesses) -> None:
        self._guesses = guesses
        self._running = Running(guesses)
        self._busy = BusyNodes(guesses)
        self._steps: deque[_Step] = deque()
        """Those that are not settled."""
        self._waiting: dict[Bundle, deque[Guess]] = {}
        self._reported: OrderedDict[Bundle, None] = OrderedDict()
        """Every bundle that a queue has had, the latest last."""
        self._has_run: set[Bundle] = set()
        self._use: dict[str, Resources] = {}
        self._settled_use: dict[str, Resources] = {}
        self._joined_s = -math.inf

    def note(self, now_s: float, queued: Mapping[Bundle, int], loads: Loads) -> None:
        """`loads` has the nodes that have joined, changed or left."""
        while self._steps and self._steps[0].time_s < now_s - LAG_S:
            self._settle(self._steps.popleft())
        step = _Step(now_s, queued, loads)
        for bundle in {**self._waiting, **queued}:
            self._note_queue(step, bundle)
        for node, (used, _) in loads.items():
            if node not in self._use:
                self._joined_s = now_s
            before, self._use[node] = self._use.get(node, {}), used
            if rise := _more(used, before):
                step.rises[node] = rise
            if fall := _more(before, used):
                step.falls[node] = fall
        _match(step, step)
        for earlier in self._steps:
            _match(step, earlier)
            _match(earlier, step)
        self._steps.append(step)

    def finish(self, now_s: float) -> None:
        while self._steps:
            self._settle(self._steps.popleft())
        self._busy.end_all(now_s)

    def _note_queue(self, step: _Step, bundle: Bundle) -> None:
        count, waiting = step.queued.get(bundle, 0), self._waiting.pop(bundle, deque())
        if not waiting and self._steps:
            # A whole queue drops out of one report when Ray passes it from node to node.
            gone = self._steps[-1].left.get(bundle, deque())
            while gone and len(waiting) < count:
                waiting.appendleft(gone.pop())
        for job in self._guesses.add(_work(bundle), step.time_s, max(count - len(waiting), 0)):
            job.was_queued = True
            waiting.append(job)
        if len(waiting) > count:
            step.left[bundle] = deque(waiting.popleft() for _ in range(len(waiting) - count))
        if waiting:
            self._waiting[bundle], self._reported[bundle] = waiting, None
            self._reported.move_to_end(bundle)

    def _settle(self, step: _Step) -> None:
        running, now_s = self._running, step.time_s
        for node, freed in step.falls.items():
            running.end_on(node, freed, now_s)
            running.excess.update(freed)
        self._has_run.update(job.bundle for job, _ in step.starts)
        replacing = self._replacing(step)
        for job in replacing:
            running.excess.update(dict(job.bundle.shape))
        for node, rise in step.rises.items():
            take_overlap(rise, running.excess)
            self._explain(step, node, rise)
        # A worker that is done takes the next task of its shape, so that is the likeliest.
        nodes = [running.end_one_like(job.bundle, now_s) for job in replacing]
        others = running.end_excess(now_s)
        unexplained = [node for node, freed in step.falls.items() if any(freed.values())]
        running.split_excess(unexplained, self._reported, now_s)
        for job, node in zip(replacing, nodes, strict=True):
            if take(running.excess, job.bundle.shape) or not job.bundle.shape:
                # Nothing made room for it, so it came and went between two samples.
                job.start_s = job.end_s = now_s
                self._busy.explain(job, now_s)
            else:
                step.starts.append((job, node or next(iter(others or step.rises), _UNKNOWN_NODE)))
        for job, node in step.starts:
            running.start(job, node, now_s)
        for node, (used, is_held) in step.loads.items():
            self._settled_use.pop(node, None)
            self._settled_use |= {node: used} if used else {}
            if is_held:
                self._busy.begin(node, now_s, running.last_ended.get(node))
            else:
                self._busy.end(node, now_s, is_used=bool(used))

    def _replacing(self, step: _Step) -> list[Guess]:
        """The jobs that started with no rise to match. Those that cannot have are withdrawn."""
        replacing: list[Guess] = []
        for bundle, jobs in step.left.items():
            if jobs and self._could_start(bundle, step):
                replacing += jobs
            else:
                for job in jobs:
                    job.end_s = step.time_s
        return replacing

    def _could_start(self, bundle: Bundle, step: _Step) -> bool:
        # A recording has no labels, so only an earlier start shows that a selector can be met.
        if any(bundle.selectors) and bundle not in self._has_run:
            return False
        if self._joined_s >= step.time_s - LAG_S or not bundle.shape:
            return True
        uses = chain(self._settled_use.values(), (used for used, _ in step.loads.values()))
        return any(all(use.get(name, 0) >= n for name, n in bundle.shape) for use in uses)

    def _explain(self, step: _Step, node: str, rise: dict[str, int]) -> None:
        """Finds jobs for what is left of a rise."""
        # A larger job may have replaced a smaller one, and its queue may show that only later.
        for later in self._steps:
            for bundle, jobs in later.left.items():
                size = dict(bundle.shape)
                if (
                    jobs
                    and take(dict(step.loads[node][0]), bundle.shape)
                    and take_overlap(rise, size)
                ):
                    step.starts.append((jobs.popleft(), node))
                    self._running.excess.update(size)
        if not any(rise.values()):
            return
        for bundle, copies in self._sizes(step, rise):
            new = self._guesses.add(_work(bundle), step.time_s, copies)
            step.starts += [(job, node) for job in new]

    def _sizes(self, step: _Step, rise: dict[str, int]) -> list[tuple[Bundle, int]]:
        """As few jobs as may be, of the shapes that queues have shown."""
        recent = islice(reversed(self._reported), SHAPES_TRIED)
        for bundle in chain(_largest_first(step.queued), _largest_first(recent)):
            if to_shape(rise) == tuple((k, n * _copies(rise, bundle)) for k, n in bundle.shape):
                return [(bundle, _copies(rise, bundle))]
        sizes = []
        for bundle in _largest_first(step.queued):
            copies = min(_copies(rise, bundle), step.queued[bundle])
            if copies and take(rise, tuple((k, n * copies) for k, n in bundle.shape)):
                sizes.append((bundle, copies))
        return [*sizes, (Bundle(rest), 1)] if (rest := to_shape(rise)) else sizes


def _match(leaving: _Step, rising: _Step) -> None:
    for bundle in _largest_first(leaving.left):
        jobs = leaving.left[bundle]
        for node, rise in rising.rises.items() if jobs else ():
            while jobs and take(rise, bundle.shape):
                rising.starts.append((jobs.popleft(), node))


def _largest_first(bundles: Iterable[Bundle]) -> list[Bundle]:
    """More kinds of resource count as larger, since plainer shapes fit into those."""
    return sorted(bundles, key=lambda each: (len(each.shape), each.shape), reverse=True)


def _copies(amounts: Resources, bundle: Bundle) -> int:
    return min((amounts.get(name, 0) // units for name, units in bundle.shape), default=0)


def _more(amounts: Resources, than: Resources) -> dict[str, int]:
    return {name: n - than.get(name, 0) for name, n in amounts.items() if n > than.get(name, 0)}


def _work(bundle: Bundle) -> Work:
    return Work((bundle,), kind=JobKind.TASK if bundle.shape else JobKind.ACTOR)
