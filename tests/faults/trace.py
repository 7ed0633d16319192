"""What happened in one run: counted always, and written out when a seed is replayed."""

import contextlib
import sys
import traceback
from collections import Counter
from typing import NamedTuple

import structlog

from tests.faults.virtual_time import current_process


class Violation(NamedTuple):
    invariant: str
    message: str


class Trace:
    def __init__(self, timeline, keep_lines):
        self.counts = Counter()
        self.violations = []
        self.length_s = 0.0
        self.lines = [] if keep_lines else None
        self.on_violation = lambda: None
        self._timeline = timeline

    def note(self, name, *detail):
        self.counts[name] += 1
        self.say(name, *detail)

    def say(self, *words):
        if self.lines is not None:
            process, timeline = current_process.get(), self._timeline
            who = process.name if process else "world"
            text = " ".join(map(str, words))
            self.lines.append(f"{timeline.now_s - timeline.start_s:8.3f}  {who:<14} {text}")

    def close(self):
        """What happens while a run is torn down is no part of it."""
        self.length_s = self._timeline.now_s - self._timeline.start_s
        self.note = self.say = self.violate = lambda *_: None

    def violate(self, invariant, message):
        self.say(f"VIOLATION of {invariant!r}:", message)
        self.violations.append(Violation(invariant, message))
        self.on_violation()

    @contextlib.contextmanager
    def taking_logs(self):
        before = structlog.get_config()
        structlog.configure(wrapper_class=lambda *_, **__: _Logger(self))
        try:
            yield
        finally:
            structlog.configure(**before)

    def log(self, event, **fields):
        if event == "instance_state":
            name = f"instance {fields['state']}: {fields['code']}"
            self.note(name, fields["instance_id"], f"({fields['detail']})")
        else:
            self.note(f"log: {event}", *(f"{key}={value}" for key, value in fields.items()))


class _Logger:
    def __init__(self, trace):
        self.info = self.warning = trace.log
        self._trace = trace

    def debug(self, event, **fields):
        pass

    def error(self, event, **fields):
        """The services survive an error that they did not expect, but it is still a bug."""
        cause = fields.get("exc_info") or sys.exception()
        where = "".join(traceback.format_exception(cause)[-3:]) if cause else fields
        self._trace.violate("error", f"{event}: {where}")

    exception = error
