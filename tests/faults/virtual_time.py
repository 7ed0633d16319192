"""An asyncio event loop whose clock is the model's, so that the services run in it unchanged."""

import asyncio
import contextlib
import contextvars
import inspect
import random
import uuid
from itertools import count
from unittest import mock

THREAD_S = 0.002
# A loop that turns this often while its clock moves by less than a second is spinning.
MAX_TURNS_A_SECOND = 20_000

current_process = contextvars.ContextVar("process", default=None)


class SpinningError(Exception):
    pass


class VirtualLoop(asyncio.BaseEventLoop):
    """Where a real loop would wait for its sockets, this one runs the model."""

    def __init__(self, simulation):
        super().__init__()
        self.between_turns = []
        """Called whenever every task is at an await."""
        self._simulation = simulation
        self._timeline = simulation.timeline
        self._selector = self
        # Seconds since the epoch are too large for a double to hold nanoseconds.
        self._clock_resolution = 1e-6
        self._turns, self._second = 0, 0
        self.set_task_factory(_owned_task)

    def time(self):
        return self._timeline.now_s

    def select(self, timeout):
        for call in self.between_turns:
            call()
        timeline = self._timeline
        if timeout != 0 and not self._ready:
            self._simulation.run_until(min(timeline.next_s, timeline.now_s + timeout))
        second = int(timeline.now_s)
        self._turns, self._second = self._turns + 1 if second == self._second else 0, second
        if self._turns > MAX_TURNS_A_SECOND:
            self._turns = 0
            raise SpinningError
        return ()

    def run_in_executor(self, executor, function, *arguments):
        """No thread: the work is done at once, and its result arrives a moment later."""
        future = self.create_future()
        try:
            outcome = function(*arguments)
        except Exception as error:
            outcome = error
        self.call_later(THREAD_S, settle, future, outcome)
        return future

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


def settle(future, outcome):
    if not future.done():
        (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)


def _owned_task(loop, coroutine, context=None):
    task = asyncio.Task(coroutine, loop=loop, context=context)
    if process := context.get(current_process) if context else current_process.get():
        process.tasks[task] = None
        task.add_done_callback(process.tasks.pop)
    return task


def _is_async(call):
    code = getattr(call, "__code__", None)
    return bool(code and code.co_flags & inspect.CO_COROUTINE)


@contextlib.contextmanager
def repeatable(loop, seed):
    """Take away every clock and source of chance that the services and their libraries read."""
    serial, state = count(1), random.getstate()
    random.seed(seed)
    with (
        mock.patch("time.monotonic", loop.time),
        mock.patch("time.time", loop.time),
        mock.patch("secrets.token_hex", lambda size=32: f"{next(serial):0{2 * size}x}"),
        mock.patch("os.getpid", return_value=1),
        mock.patch("socket.gethostname", return_value="host"),
        mock.patch("uuid.uuid4", side_effect=lambda: uuid.UUID(int=next(serial))),
        # Tenacity otherwise spends a tenth of a run on inspecting the same few functions.
        mock.patch("tenacity._utils.is_coroutine_callable", _is_async),
    ):
        try:
            yield
        finally:
            random.setstate(state)
