"""`heliostat top` on a real pseudo-terminal, and its charts."""

import asyncio
import contextlib
import itertools
import os
import pty
import re
import signal
import termios

import pytest
from rich.console import Console

from heliostat_cli.commands.top.chart import bars, peaks
from heliostat_cli.commands.top.frame import frame
from heliostat_cli.commands.top.watch import Watch
from heliostat_state.service import StateService
from tests.cli.processes import COMMAND, environment, heliostat
from tests.services import stack as stacks
from tests.support.hosting import hosted
from tests.support.programs import ROOT
from tests.support.waiting import eventually

HOME, CURSOR_BACK, SCREEN_BACK = "\x1b[H", "\x1b[?25h", "\x1b[?1049l"
COLOUR = re.compile(r"\x1b\[(\d+;)*(3|4|9)\d[;m]")


@pytest.fixture
def stack(tmp_path):
    return stacks.Stack(tmp_path)


class Terminal:
    def __init__(self):
        self.ours, self.theirs = pty.openpty()
        termios.tcsetwinsize(self.ours, (24, 80))
        os.set_blocking(self.ours, False)
        self.settings = termios.tcgetattr(self.theirs)
        self._written = b""

    def text(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                self._written += os.read(self.ours, 2**16)
        return self._written.decode(errors="replace")

    def screen(self):
        return re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", self.text().rpartition(HOME)[2]).split("\r\n")

    async def shows(self, words):
        await eventually(lambda: words in " ".join(self.screen()), repr(words))

    async def fills(self, rows, columns):
        await eventually(lambda: [*map(len, self.screen())] == [columns] * rows, "a full frame")

    def is_sound(self):
        ending = self.text().rpartition(HOME)[2]
        is_restored = termios.tcgetattr(self.theirs) == self.settings
        return is_restored and CURSOR_BACK in ending and SCREEN_BACK in ending


@contextlib.asynccontextmanager
async def top(address, **variables):
    terminal = Terminal()
    unset = ("COLUMNS", "LINES", "NO_COLOR")
    env = {k: v for k, v in environment().items() if k not in unset} | {"TERM": "xterm"} | variables
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.theirs)
    process = await asyncio.create_subprocess_exec(
        *COMMAND, "top", "--address", address, env=env, start_new_session=True, **streams
    )
    try:
        yield terminal, process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
        os.close(terminal.ours)
        os.close(terminal.theirs)


async def test_top_follows_a_resize_outlasts_a_restart_and_quits_on_q(stack, monkeypatch):
    async with contextlib.AsyncExitStack() as later:
        async with stack.running():
            address = stack.peer.address
            await stack.beat("head", waiting=[(2, {"GPU": 1})])
            terminal, process = await later.enter_async_context(top(address))
            await terminal.shows("2 tasks or actors (1 GPU each)")
            await terminal.fills(24, 80)
            termios.tcsetwinsize(terminal.ours, (40, 120))
            process.send_signal(signal.SIGWINCH)
            await terminal.fills(40, 120)
            await terminal.shows("launch 2 x gpu")
        await terminal.shows("so this is out of date")
        port = int(address.rpartition(":")[2])
        monkeypatch.setattr(stacks, "hosted", lambda services: hosted(services, port=port))
        async with stack.running():
            await stack.beat("head", waiting=[(1, {"CPU": 3})])
            await terminal.shows("1 task or actor (3 CPU)")
            assert "out of date" not in " ".join(terminal.screen())
            os.write(terminal.ours, b"q")
            assert await process.wait() == 0
        assert terminal.is_sound()
        assert COLOUR.search(terminal.text())


async def test_top_without_colour_leaves_the_terminal_sound_on_an_interrupt(stack):
    async with stack.running(), top(stack.peer.address, NO_COLOR="1") as (terminal, process):
        await terminal.shows("is healthy")
        process.send_signal(signal.SIGINT)
        assert await process.wait() == 0
        assert terminal.is_sound()
        assert not COLOUR.search(terminal.text())


@pytest.mark.virtual_time
async def test_charts_have_the_nodes_the_work_and_the_gaps_of_before_top_began(stack):
    async with stack.running():
        await stack.beat("head", waiting=[(1, {"GPU": 1})])
        await asyncio.sleep(30)
        await stack.beat("gpu-1")
        await stack.beat("head")
        await asyncio.sleep(30)
    await asyncio.sleep(60)
    async with stack.running():
        await stack.beat("head")
        await asyncio.sleep(30)
        await (watch := Watch(stack.peer, 600)).begin()
    counts = [each for each, _ in itertools.groupby(x[1:] for x in watch.samples)]
    assert (counts[0], counts[-3:]) == ((1, 1), [(2, 0), (None, None), (1, 0)])


async def test_one_frame_goes_to_a_pipe_and_fits_any_size(stack):
    async with stack.running():
        await stack.beat("head", waiting=[(1, {"GPU": 1})])
        await stack.until_states(STARTING=1)
        await stack.beat("gpu-1")
        await stack.beat("head")
        await stack.until(stack.events, lambda events: "JOINED" in str(events), "the node")
        done = await asyncio.to_thread(heliostat, "top", "--address", stack.peer.address)
        await (watch := Watch(stack.peer, 600)).begin()
    assert (done.returncode, done.stdout.count("is healthy"), "\x1b" in done.stdout) == (
        0,
        1,
        False,
    )
    for width, height in ((1, 1), (20, 5), (40, 12), (80, 24), (200, 70)):
        console = Console(width=width)
        assert 0 < len(console.render_lines(frame(watch, console.options, height))) <= height


async def test_top_of_another_service_is_refused_in_one_line():
    async with hosted(lambda _: [StateService(None, heartbeat_timeout_s=600)]) as peer:
        done = await asyncio.to_thread(heliostat, "top", "--address", peer.address)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "is not the autoscaler service" in done.stderr


def test_chart_keeps_a_short_peak_and_tells_zero_from_unknown():
    columns = peaks([(10, 0), (20, 8), (21, 2), (40, None), (50, 4)], 0, 60, 6)
    assert columns == [None, 0, 8, 2, None, 4]
    assert bars(columns, 2, ascii_only=False) == ["  █   ", " _█▄ █"]


def test_picture_of_top_fetches_nothing():
    picture = (ROOT / "docs" / "top.svg").read_text()
    assert re.findall(r"\w+://[^\"]*", picture) == ["http://www.w3.org/2000/svg"]
