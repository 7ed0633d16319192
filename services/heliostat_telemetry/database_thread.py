"""Runs database work on one thread of its own, so that a slow disk holds up no other service."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from heliostat.errors import UnavailableError
from heliostat.observability.conditions import Conditions

ResultT = TypeVar("ResultT")


class DatabaseThread:
    def __init__(self, name: str, thread: ThreadPoolExecutor) -> None:
        self._name = name
        self._thread = thread
        self._conditions = Conditions()

    async def run(self, work: Callable[[], ResultT]) -> ResultT:
        try:
            result = await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except sqlite3.Error as error:
            message = f"the {self._name} cannot be used: {error}"
            self._conditions.report(self._name, message)
            raise UnavailableError(message) from error
        self._conditions.report(self._name, None)
        return result
