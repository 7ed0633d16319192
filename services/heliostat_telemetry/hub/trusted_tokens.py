"""Keeps which service account tokens have passed a review, for the hub's next start.

It has a file of its own, so that no backup carries trust to another hub or another time.
"""

import contextlib
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from heliostat.observability.conditions import Conditions
from heliostat.storage import open_database

FILE_NAME = "trusted-tokens.sqlite"
MIGRATIONS = (
    """
    CREATE TABLE tokens (
        digest BLOB PRIMARY KEY,
        namespace TEXT NOT NULL,
        account TEXT NOT NULL,
        reviewed_s REAL NOT NULL,
        until_s REAL NOT NULL
    ) WITHOUT ROWID
    """,
)


class TrustedToken(NamedTuple):
    digest: bytes
    namespace: str
    account: str
    reviewed_s: float
    until_s: float


class TrustedTokens:
    """No caller waits for a write, and one that fails is only logged."""

    def __init__(self, state_dir: Path) -> None:
        self._files = contextlib.ExitStack()
        self._database = self._files.enter_context(open_database(state_dir / FILE_NAME, MIGRATIONS))
        self._thread = self._files.enter_context(ThreadPoolExecutor(1, "trusted-tokens"))
        self._conditions = Conditions()

    def load(self) -> list[TrustedToken]:
        """Call it before any write. A review in the future means that the clock was set back."""
        holds, now = "reviewed_s <= ?1 AND ?1 < until_s", (time.time(),)
        rows = self._database.execute(f"SELECT * FROM tokens WHERE {holds}", now).fetchall()
        self._write(f"DELETE FROM tokens WHERE NOT ({holds})", now)
        return [TrustedToken(*row) for row in rows]

    def add(self, token: TrustedToken) -> None:
        self._thread.submit(self._write, "REPLACE INTO tokens VALUES (?, ?, ?, ?, ?)", token)

    def forget(self, digest: bytes) -> None:
        self._thread.submit(self._write, "DELETE FROM tokens WHERE digest = ?", (digest,))

    def close(self) -> None:
        self._files.close()

    def _write(self, statement: str, values: tuple[object, ...]) -> None:
        problem = None
        try:
            with self._database:
                self._database.execute(statement, values)
        except sqlite3.Error as error:
            problem = f"a restart would forget which tokens have passed a review: {error}"
        self._conditions.report("trusted tokens", problem)
