"""One cluster's history and ledger, and the thread on which both are used."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from heliostat.storage import Database, open_database
from heliostat_telemetry import cost_store, event_store


class ClusterFiles(NamedTuple):
    history: Database
    ledger: Database
    thread: ThreadPoolExecutor


@contextlib.contextmanager
def open_files(folder: Path) -> Iterator[ClusterFiles]:
    with (
        open_database(folder / event_store.FILE_NAME, event_store.MIGRATIONS) as history,
        open_database(folder / cost_store.FILE_NAME, cost_store.MIGRATIONS) as ledger,
        ThreadPoolExecutor(max_workers=1, thread_name_prefix="history") as thread,
    ):
        yield ClusterFiles(history, ledger, thread)
