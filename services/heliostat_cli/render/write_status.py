"""The mode, a pause and another writer, for people."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.api.instances.v1 import instances_pb2
from heliostat.model.write_status import IN_SHADOW, NEVER_DRAINS, Mode
from heliostat.wire.write_status import read_standing
from heliostat_cli.render.reports import line


def standing_lines(message: instances_pb2.Standing, said: str = "") -> Iterator[RenderableType]:
    """None while it scales in the usual way, and none that would repeat a part of `said`."""
    if message.mode not in instances_pb2.Mode.values():
        yield line(("Mode: ", "yellow"), "one that only a later release of Heliostat knows")
        return
    standing = read_standing(message)
    if standing.mode is not Mode.ACTIVE:
        reason = IN_SHADOW if standing.mode is Mode.SHADOW else NEVER_DRAINS
        yield line(("Mode: ", "yellow"), reason.message)
    for hold in (standing.exclusion, standing.pause.reason if standing.pause else None):
        if hold is not None and hold.message not in said:
            yield line(("Not acting: ", "yellow"), hold.message)


def pause_view(answer: autoscaler_pb2.PauseResponse) -> RenderableType:
    return Group(*standing_lines(answer.standing))


def resume_view(answer: autoscaler_pb2.ResumeResponse) -> RenderableType:
    outcome = "The pause has ended." if answer.was_paused else "Scaling was not paused."
    return Group(line(outcome), *standing_lines(answer.standing))
