"""The memory and CPU of a process and all its descendants."""

import contextlib
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

SAMPLE_S = 0.05


@dataclass
class Usage:
    peak_rss_mb: float = 0.0
    """The sum of each process's high-water mark, which the kernel keeps from its start."""
    peak_pss_mb: float = 0.0
    """The largest sample."""
    cpu_s: float = 0.0
    wall_s: float = 0.0

    @property
    def cpu_percent(self) -> float:
        return 100 * self.cpu_s / self.wall_s


@contextlib.contextmanager
def metered(pid: int, sample_s: float = SAMPLE_S) -> Iterator[Usage]:
    """The usage is complete once the block has ended. The process must outlive it."""
    root, usage, done = psutil.Process(pid), Usage(), threading.Event()

    def sample() -> None:
        with contextlib.suppress(psutil.Error, OSError):
            tree = _tree(root)
            rss, pss = sum(map(high_water, tree)), sum(p.memory_full_info().pss for p in tree)
            usage.peak_rss_mb = max(usage.peak_rss_mb, rss / 1e6)
            usage.peak_pss_mb = max(usage.peak_pss_mb, pss / 1e6)

    def keep_sampling() -> None:
        while not done.wait(sample_s):
            sample()

    began_s, before_s = time.monotonic(), _cpu_s(root)
    sampler = threading.Thread(target=keep_sampling)
    sampler.start()
    try:
        yield usage
    finally:
        done.set()
        sampler.join()
    sample()
    usage.cpu_s, usage.wall_s = _cpu_s(root) - before_s, time.monotonic() - began_s


def _tree(root: psutil.Process) -> list[psutil.Process]:
    return [root, *root.children(recursive=True)]


def _cpu_s(root: psutil.Process) -> float:
    """User and system time, with that of children that have ended."""
    return sum(sum(process.cpu_times()[:4]) for process in _tree(root))


def high_water(process: psutil.Process) -> int:
    found = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0
