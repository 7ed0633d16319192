import asyncio
import contextlib
import inspect
import os
import signal
import sys

import pytest
import structlog

pytest.register_assert_rewrite("tests.providers.contract", "tests.support", "tests.e2e.processes")

from tests.support.memory_grpc import grpc_in_memory  # noqa: E402
from tests.support.virtual_time import VirtualTimeLoop, install_clocks  # noqa: E402

install_clocks()

# Many images turn the bytecode cache off. Each run and each subprocess would then compile again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

VIRTUAL_TIME_FOLDERS = ("services", "state")


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and so would the programs that tests interrupt."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _in_virtual_time(item):
    """The marker nearest to the test decides, and without one its folder does."""
    if not inspect.iscoroutinefunction(item.function):
        return False
    for marker in item.iter_markers():
        if marker.name in ("virtual_time", "real_time", "ray"):
            return marker.name == "virtual_time"
    return item.path.parent.name in VIRTUAL_TIME_FOLDERS


def pytest_asyncio_loop_factories(item):
    if _in_virtual_time(item):
        return {"virtual_time": VirtualTimeLoop}
    return {"real_time": asyncio.new_event_loop}


@pytest.fixture(autouse=True)
def _grpc_transport(request):
    with grpc_in_memory() if _in_virtual_time(request.node) else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _plain_tracebacks():
    """By default structlog draws each frame's variables, which can block a server for seconds."""
    for processor in structlog.get_config()["processors"]:
        if isinstance(processor, structlog.dev.ConsoleRenderer):
            processor.exception_formatter = structlog.dev.plain_traceback


@pytest.fixture(autouse=True, scope="session")
def _state_home(tmp_path_factory):
    """Servers make their token there, and tests must not touch the developer's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state-home")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _no_terminal_width():
    """Reports follow these variables, and the processes of pytest-xdist are given a `COLUMNS`."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("COLUMNS", "KUBERNETES_SERVICE_HOST"):
            patch.delenv(name, raising=False)
        yield


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """In `make test-slow`, one process gets all tests that start Ray. The others go by file.

    Ray gives up on a slow start, and one cluster that starts nodes can fill two cores. That
    process has the most to do, so its tests come first.
    """
    for item in items:
        group = "ray" if item.get_closest_marker("ray") else str(item.path)
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: not item.get_closest_marker("ray"))
