"""A plan's notes, failed launches and warnings."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence

from heliostat.api.autoscaler.v1 import plan_pb2
from heliostat.api.instances.v1 import instances_pb2
from heliostat.model.reason import duration, types_named
from heliostat.wire.times import seconds
from heliostat.words.causes import without
from heliostat.words.remark import Remark

MAX_NOTES = 20


def notes(plan: plan_pb2.Plan, said: Sequence[str] = ()) -> Iterator[Remark]:
    """Here and below, `said` has the causes that other lines give."""
    for note in plan.notes[:MAX_NOTES]:
        yield Remark("Note: ", "warning", without(said, note.message))


def notices(
    backoffs: Iterable[instances_pb2.Backoff],
    warnings: Iterable[str],
    said: Sequence[str] = (),
    *,
    is_held: bool = False,
) -> Iterator[Remark]:
    alike: dict[tuple[str, bool], list[instances_pb2.Backoff]] = {}
    for each in backoffs:
        alike.setdefault((each.message, each.last_resort), []).append(each)
    for failed in alike.values():
        backoff = min(failed, key=lambda each: seconds(each.retry_time))
        which = types_named([each.node_type for each in failed]) + next_try(backoff, is_held)
        yield Remark("Launch failed: ", "bad", which + without(said, f": {backoff.message}"))
    for warning in warnings:
        yield Remark("Warning: ", "warning", without(said, warning))


def next_try(backoff: instances_pb2.Backoff, is_held: bool) -> str:
    """It goes before the cause, whose end may be cut.

    Empty once the back-off is over, and while Heliostat may not act, since it then tries nothing.
    """
    wait_s = math.ceil(seconds(backoff.retry_time) - time.time())
    sooner = ", or at once for work that no other type fits" if backoff.last_resort else ""
    return f" (next try in {duration(wait_s)}{sooner})" if wait_s > 0 and not is_held else ""
