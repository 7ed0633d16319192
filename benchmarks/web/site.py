"""A real `heliostat ui`, and the ways to time one of its pages."""

import asyncio
import contextlib
import html
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from playwright.async_api import Browser, Error, async_playwright

from benchmarks.rig.programs import free_ports, running_module
from benchmarks.rig.waiting import TIMEOUT_S, pause, wait_for
from heliostat.errors import HeliostatError

_CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update"]
_NOTE_WHEN_READY = """
    new MutationObserver(() => { window.readyMs ??= performance.now(); })
      .observe(document, { subtree: true, attributeFilter: ["data-ready"] });
"""
_PROBLEM = re.compile(r'id="problem">([^\n]*)|(This part cannot be shown[^\n]*)')


class Server(NamedTuple):
    """How a command reaches a hub or one Heliostat."""

    env: dict[str, str]
    token: str
    flags: list[str]


class Page(NamedTuple):
    name: str
    path: str
    shows: str
    """A pattern that is in the page only if it has its data."""
    command: Sequence[str] = ()
    """The command that answers the same question, if there is one."""
    charts: int = 0
    in_browser: bool = True


class Site:
    def __init__(self, url: str, server: Server, env: dict[str, str]) -> None:
        self._url, self._server, self._env = url, server, env
        self._headers = {"Authorization": f"Bearer {server.token}"}

    async def get(self, path: str) -> str:
        def read() -> str:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            request = urllib.request.Request(self._url + path, headers=self._headers)
            try:
                with opener.open(request, timeout=TIMEOUT_S) as answer:
                    return str(answer.read().decode())
            except urllib.error.HTTPError as error:
                problem = _problem(error.read().decode())
                raise HeliostatError(f"{path} has the status {error.code}: {problem}") from None

        pause(0)
        return await asyncio.to_thread(read)

    async def link(self, path: str, to: str) -> str:
        """The first link of a page whose address begins with the pattern `to`."""
        if not (found := re.search(f'href="({to}[^"]*)"', await self.get(path))):
            raise HeliostatError(f"{path} has no link to {to}")
        return html.unescape(found[1])

    async def html_s(self, page: Page) -> float:
        began_s = time.perf_counter()
        text = await self.get(page.path)
        took_s = time.perf_counter() - began_s
        _check(page, text)
        return took_s

    async def visits_s(self, browser: Browser, page: Page, count: int) -> list[float]:
        """The first is with an empty cache. Each lasts from the navigation until all is drawn."""
        times_s = []
        async with await browser.new_context(extra_http_headers=self._headers) as context:
            context.set_default_timeout(1000 * TIMEOUT_S)
            await context.add_init_script(_NOTE_WHEN_READY)
            tab = await context.new_page()
            for _ in range(count):
                pause(0)
                try:
                    answer = await tab.goto(self._url + page.path, wait_until="commit")
                    await tab.wait_for_selector("html[data-ready]", state="attached")
                except Error as error:
                    raise HeliostatError(f"{page.path} was not drawn: {error}") from None
                times_s.append(await tab.evaluate("window.readyMs") / 1000)
                _check(page, await answer.text() if answer else "")
                if (drawn := await tab.locator(".plot:has(.trace)").count()) < page.charts:
                    raise HeliostatError(f"{page.path} drew {drawn} of {page.charts} charts")
        return times_s

    async def command_s(self, page: Page) -> float:
        words = [sys.executable, "-P", "-m", "heliostat_cli", *page.command, *self._server.flags]
        pause(0)
        began_s = time.perf_counter()
        done = await asyncio.to_thread(
            subprocess.run, words, env=self._env, capture_output=True, text=True, timeout=TIMEOUT_S
        )
        took_s = time.perf_counter() - began_s
        if done.returncode or not done.stdout:
            said = done.stderr or done.stdout
            raise HeliostatError(f"`heliostat {' '.join(page.command)}` failed: {said[-2000:]}")
        return took_s


def _problem(text: str) -> str:
    found = _PROBLEM.search(text)
    return found[1] or found[2] if found else ""


def _check(page: Page, text: str) -> None:
    if problem := _problem(text):
        raise HeliostatError(f"{page.path} shows an error: {problem}")
    if not re.search(page.shows, text, re.DOTALL) or text.count("data-chart=") < page.charts:
        raise HeliostatError(f"{page.path} lacks its data, so its time says nothing")


@contextlib.contextmanager
def running_site(server: Server, folder: Path) -> Iterator[Site]:
    (port,) = free_ports(1)
    own = {key: value for key, value in os.environ.items() if not key.startswith("HELIOSTAT_")}
    env = own | server.env | {"XDG_STATE_HOME": str(folder)}
    words = ["ui", f"--listen=127.0.0.1:{port}", *server.flags]
    with running_module("the site", folder / "ui.log", env, "heliostat_cli", *words) as program:

        def is_listening() -> bool:
            program.check_alive()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_for("the site", is_listening)
        yield Site(f"http://127.0.0.1:{port}", server, env)


@contextlib.asynccontextmanager
async def chromium() -> AsyncIterator[Browser]:
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        raise HeliostatError("Chromium is not on the PATH: apt-get install chromium")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(
            executable_path=path, args=[*_CHROMIUM_FLAGS, "--no-proxy-server"], handle_sigint=False
        ) as browser,
    ):
        yield browser
