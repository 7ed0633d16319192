"""Nodes that are busy with nothing in use, as with objects or an actor that reserves nothing."""

from dataclasses import replace

from heliostat.model.demand import Bundle
from heliostat_sim.ray.jobs import JobKind, Work
from heliostat_sim.recording.guesses import LAG_S, Guess, Guesses

# A node also looks like this while it starts the workers for its first tasks.
START_UP_S = 30.0

_EMPTY_ACTOR = Work((Bundle(()),), kind=JobKind.ACTOR)


class BusyNodes:
    """Such a time is put down to the job that came before it. With none, it is a job itself."""

    def __init__(self, guesses: Guesses) -> None:
        self._guesses = guesses
        self._open: dict[str, tuple[float, Guess | None]] = {}
        """By node: since when, and after which job."""

    def begin(self, node: str, now_s: float, last_ended: Guess | None) -> None:
        follows = last_ended is not None and (last_ended.end_s or 0.0) >= now_s - LAG_S
        self._open.setdefault(node, (now_s, last_ended if follows else None))

    def explain(self, job: Guess, now_s: float) -> None:
        """`job` left its queue and was never seen in use, as an actor that reserves nothing."""
        for node, (since_s, cause) in self._open.items():
            if cause is None and since_s >= now_s - START_UP_S:
                self._open[node] = since_s, job
                return

    def end(self, node: str, now_s: float, *, is_used: bool = False) -> None:
        if node not in self._open:
            return
        since_s, cause = self._open.pop(node)
        if now_s - since_s <= LAG_S:
            return
        if cause is not None:
            cause.work = replace(cause.work, objects_s=now_s - since_s)
        elif not is_used or now_s - since_s > START_UP_S:
            [job] = self._guesses.add(_EMPTY_ACTOR, since_s)
            job.start_s, job.end_s = since_s, now_s

    def end_all(self, now_s: float) -> None:
        for node in list(self._open):
            self.end(node, now_s)
