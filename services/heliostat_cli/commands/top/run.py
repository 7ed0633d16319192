"""Keeps the picture up to date, and gives the terminal back as it was."""

import asyncio
import contextlib
import os
import signal
import sys
import termios
import tty
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.live import Live

from heliostat.notify import Alarm
from heliostat.rpc.channel import Peer
from heliostat_cli import queries
from heliostat_cli.commands.top.frame import frame
from heliostat_cli.commands.top.watch import Watch
from heliostat_cli.options import ClientOptions, Output
from heliostat_cli.render import reports

WINDOW_S = 600.0
REFRESH_S = 1.0
SLOWEST_REFRESH_S = 3.0
# A large cluster's status takes the server a while, which must not come out of its planning.
MAX_BUSY_SHARE = 0.1
PIPED_HEIGHT = 40


def run_top(client: ClientOptions, window_s: float, once: bool, output: Output) -> None:
    terminal = reports.console()

    async def show(peer: Peer) -> None:
        async with queries.peer_of(client, "the telemetry service") as history:
            await show_watch(Watch(peer, window_s, history))

    async def show_watch(watch: Watch) -> None:
        await watch.begin()
        if output is Output.JSON:
            reports.print_json(
                {
                    "status": reports.as_data(watch.status),
                    "events": [reports.as_data(each) for each in watch.events],
                    "samples": [each._asdict() for each in watch.samples],
                }
            )
        elif once or not sys.stdout.isatty() or not terminal.is_interactive:
            height = terminal.height - 1 if sys.stdout.isatty() else PIPED_HEIGHT
            terminal.print(frame(watch, terminal.options, height))
        else:
            await _follow(watch, terminal)

    queries.ask(client, "the autoscaler service", show)


async def _follow(watch: Watch, terminal: Console) -> None:
    loop, redraw, leaving = asyncio.get_running_loop(), Alarm(), asyncio.Event()

    def leave() -> None:
        leaving.set()
        redraw.ring()

    async def poll() -> None:
        took_s = 0.0
        while True:
            await asyncio.sleep(min(max(took_s / MAX_BUSY_SHARE, REFRESH_S), SLOWEST_REFRESH_S))
            began = loop.time()
            await watch.refresh()
            took_s = loop.time() - began
            redraw.ring()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        loop.add_signal_handler(number, leave)
    loop.add_signal_handler(signal.SIGWINCH, redraw.ring)
    with _quit_key(leave), Live(console=terminal, screen=True, auto_refresh=False) as live:
        async with asyncio.TaskGroup() as group:
            polling = group.create_task(poll())
            while not leaving.is_set():
                picture = frame(watch, terminal.options, terminal.height, "q quits")
                live.update(picture, refresh=True)
                await redraw.wait(2 * REFRESH_S)
            polling.cancel()


@contextlib.contextmanager
def _quit_key(leave: Callable[[], None]) -> Iterator[None]:
    if sys.stdin is None or not sys.stdin.isatty():
        yield
        return
    loop, keyboard = asyncio.get_running_loop(), sys.stdin.fileno()

    def read() -> None:
        try:
            keys = os.read(keyboard, 1024)
        except OSError:
            keys = b""
        if not keys or b"q" in keys.lower():
            leave()

    before = termios.tcgetattr(keyboard)
    try:
        tty.setcbreak(keyboard)
        # Ctrl-Z would leave the shell on our screen, with no cursor.
        mode = termios.tcgetattr(keyboard)
        mode[tty.CC][termios.VSUSP] = os.fpathconf(keyboard, "PC_VDISABLE")
        termios.tcsetattr(keyboard, termios.TCSANOW, mode)
        loop.add_reader(keyboard, read)
        yield
    finally:
        loop.remove_reader(keyboard)
        # A terminal that has hung up cannot be set.
        with contextlib.suppress(termios.error):
            termios.tcsetattr(keyboard, termios.TCSAFLUSH, before)
