"""The jobs that a replay takes to be running, and which of them ended when use fell."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Container, Iterable
from dataclasses import replace

from heliostat.model.demand import Bundle
from heliostat.model.resources import to_shape
from heliostat_sim.recording.guesses import Guess, Guesses, take, take_overlap


class Running:
    """A job's node is only a hint: where work replaced work, no sample says on which node."""

    def __init__(self, guesses: Guesses) -> None:
        self.excess: Counter[str] = Counter()
        """By how much these jobs hold more than the cluster uses. That much of them has ended."""
        self.last_ended: dict[str, Guess] = {}
        """By node."""
        self._guesses = guesses
        self._by_bundle: dict[Bundle, OrderedDict[Guess, None]] = {}
        self._by_node: defaultdict[str, dict[Guess, None]] = defaultdict(dict)

    def start(self, job: Guess, node: str, now_s: float) -> None:
        job.submit_s, job.start_s, job.node = min(job.submit_s, now_s), now_s, node
        self._by_bundle.setdefault(job.bundle, OrderedDict())[job] = None
        self._by_node[node][job] = None

    def end_on(self, node: str, freed: dict[str, int], now_s: float) -> None:
        """Takes from `freed` the node's own jobs: one of just that size, or else the oldest."""
        jobs, size = list(self._by_node[node]), to_shape(freed)
        for job in sorted(jobs, key=lambda job: job.bundle.shape != size):
            if take(freed, job.bundle.shape):
                self._end(job, now_s)

    def end_one_like(self, bundle: Bundle, now_s: float) -> str:
        """Ends the oldest such job if the excess covers it. Returns its node, or else nothing."""
        if bundle not in self._by_bundle or not take(self.excess, bundle.shape):
            return ""
        job = next(iter(self._by_bundle[bundle]))
        self._end(job, now_s)
        return job.node

    def end_excess(self, now_s: float) -> list[str]:
        """Ends whole jobs on any node, and returns their nodes."""
        if not (size := to_shape(self.excess)):
            return []

        def likelihood(bundle: Bundle) -> tuple[bool, float]:
            return bundle.shape != size, next(iter(self._by_bundle[bundle])).start_s or 0.0

        nodes = []
        for bundle in sorted(self._by_bundle, key=likelihood):
            while node := self.end_one_like(bundle, now_s):
                nodes.append(node)
        return nodes

    def split_excess(self, nodes: Iterable[str], reported: Container[Bundle], now_s: float) -> None:
        """Less has ended than any job holds, so one whose size was guessed was really two.

        It is on one of `nodes`, whose use fell, or has a size that no queue has `reported`.
        """
        if not any(self.excess.values()):
            return
        jobs = [job for node in nodes for job in self._by_node[node]]
        jobs += [j for b, each in self._by_bundle.items() if b not in reported for j in each]
        for job in dict.fromkeys(job for job in jobs if not job.was_queued):
            rest, selectors = dict(job.bundle.shape), job.bundle.selectors
            if not (ended := take_overlap(rest, self.excess)):
                continue
            self._end(job, now_s)
            job.work = replace(job.work, bundles=(Bundle(ended, selectors),))
            if shape := to_shape(rest):
                work = replace(job.work, bundles=(Bundle(shape, selectors),))
                self.start(self._guesses.add(work, job.submit_s)[0], job.node, job.start_s or 0.0)

    def _end(self, job: Guess, now_s: float) -> None:
        job.end_s, self.last_ended[job.node] = now_s, job
        del self._by_node[job.node][job], self._by_bundle[job.bundle][job]
        if not self._by_bundle[job.bundle]:
            del self._by_bundle[job.bundle]
