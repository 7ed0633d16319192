"""An event loop whose clock jumps to the next timer whenever nothing else can happen.

An async test opts in with `@pytest.mark.virtual_time`, or by being in one of the folders that
`tests/conftest.py` lists. It then spends no time waiting for the services' intervals, and a busy
machine cannot make a deadline pass. `time.time` and `time.monotonic` follow the loop, while
`datetime.now` does not. gRPC runs in memory, through `memory_grpc`.

The loop stands still while work given to `asyncio.to_thread` or an executor runs, so tasks take
their turns in the same order on a busy machine as on an idle one. It does not wait for a socket, a
subprocess or a thread that was started by hand, so a test that needs one of these must run in real
time.
"""

import asyncio
import concurrent.futures
import contextlib
import selectors
import time

# Each turn of the loop takes this long, so that a task that never sleeps cannot stop the clock.
TURN_S = 1e-5
# After this much real time the loop goes on without a thread, which may be waiting for the loop.
THREAD_PATIENCE_S = 1.0


class _Clock:
    """Stands in for a function of `time`, and passes calls on to it outside virtual time."""

    def __init__(self, real):
        self._real = self._read = real

    def __call__(self):
        return self._read()

    @contextlib.contextmanager
    def following(self, elapsed_s):
        began_s, before = self._real(), self._read
        self._read = lambda: began_s + elapsed_s()
        try:
            yield
        finally:
            self._read = before


_wall, _monotonic = _Clock(time.time), _Clock(time.monotonic)


def install_clocks():
    """Call it before the services are imported, since some bind `time.time` as a default value."""
    time.time, time.monotonic = _wall, _monotonic


class _JumpingSelector(selectors.DefaultSelector):
    def __init__(self):
        super().__init__()
        self.elapsed_s = 0.0
        self.thread_jobs = set()

    def select(self, timeout=None):
        self.elapsed_s += TURN_S
        if timeout is None or timeout == 0:
            return super().select(timeout)
        events = super().select(max(timeout, THREAD_PATIENCE_S) if self.thread_jobs else 0)
        if not events:
            self.elapsed_s += timeout
        return events


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """The clocks of `time` follow it from when it is made until it is closed."""

    def __init__(self, ago_s=0.0):
        """With `ago_s`, `time.time` begins that long before now."""
        selector = _JumpingSelector()
        super().__init__(selector)
        self._thread_jobs = selector.thread_jobs
        self._threads = concurrent.futures.ThreadPoolExecutor()
        self.set_default_executor(self._threads)
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(_wall.following(lambda: selector.elapsed_s - ago_s))
        self._patches.enter_context(_monotonic.following(lambda: selector.elapsed_s))

    def run_in_executor(self, executor, function, *arguments):
        work = (executor or self._threads).submit(function, *arguments)
        concurrent.futures.wait([work], THREAD_PATIENCE_S)
        job = asyncio.wrap_future(work, loop=self)
        self._thread_jobs.add(job)
        job.add_done_callback(self._thread_jobs.discard)
        return job

    async def shutdown_default_executor(self, *timeout):
        """It waits for a thread of its own, and from Python 3.12 has a deadline."""
        self._thread_jobs.add(asyncio.current_task())
        await super().shutdown_default_executor(*timeout)

    def close(self):
        with self._patches:
            super().close()
