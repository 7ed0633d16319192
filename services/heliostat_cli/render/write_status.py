"""The mode, a pause and another writer, for people."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.api.instances.v1 import instances_pb2
from heliostat.words.status import restraints
from heliostat_cli.render.reports import line, styled


def standing_lines(message: instances_pb2.Standing, said: str = "") -> Iterator[RenderableType]:
    """None while it scales in the usual way, and none that would repeat a part of `said`."""
    return map(styled, restraints(message, said))


def pause_view(answer: autoscaler_pb2.PauseResponse) -> RenderableType:
    return Group(*standing_lines(answer.standing))


def resume_view(answer: autoscaler_pb2.ResumeResponse) -> RenderableType:
    outcome = "The pause has ended." if answer.was_paused else "Scaling was not paused."
    return Group(line(outcome), *standing_lines(answer.standing))
