"""The demo's running story, above a table that is kept up to date on a terminal."""

import time
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.api.instances.v1 import instances_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.model.reason import Code
from heliostat_cli.render.reports import console, line
from heliostat_cli.render.status import nodes_table


class Display:
    def __init__(self) -> None:
        self._console = console()
        self._live = Live(console=self._console, transient=True)
        self._spinner = Spinner("dots")
        self._began = time.monotonic()

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def say(self, speaker: str, text: str, style: str = "") -> None:
        clock = f"{time.monotonic() - self._began:5.1f}s "
        self._console.print(line((clock, "dim"), (f"{speaker:<10}", "dim"), (text, style)))

    def show_text(self, text: str) -> None:
        """No line is broken, so that a link or a command can be copied."""
        self._console.print(Text(text), soft_wrap=True)

    def show_event(self, event: telemetry_pb2.Event) -> None:
        why = event.reason.message
        if event.kind == telemetry_pb2.EVENT_KIND_LAUNCH:
            self.say("heliostat", f"launch {event.count} x {event.node_type}, {why}", "green")
        elif event.kind == telemetry_pb2.EVENT_KIND_REMOVAL:
            self.say("heliostat", f"drain {event.instance_id}: {why}", "yellow")
        elif event.kind == telemetry_pb2.EVENT_KIND_UNMET:
            self.say("heliostat", f"cannot place {why}", "red")
        elif event.to_state == instances_pb2.INSTANCE_STATE_RUNNING:
            self.say("heliostat", f"{event.instance_id} is running: {why}")
        elif event.to_state == instances_pb2.INSTANCE_STATE_GONE:
            failure = f": {why}" if event.reason.code == Code.LAUNCH_FAILED else ""
            self.say("heliostat", f"{event.instance_id} is gone{failure}")

    def show_status(self, status: autoscaler_pb2.Status) -> None:
        self._spinner.update(text=line(status.problem or status.plan.summary.message))
        self._live.update(Group("", nodes_table(status), "", self._spinner))
