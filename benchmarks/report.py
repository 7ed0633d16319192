"""The parts of a benchmark's report: tables, verdicts, and what it ran on."""

import contextlib
import platform
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Verdict:
    subject: str
    measure: str
    value: float
    limit: float
    unit: str
    at_least: bool = False

    @property
    def met(self) -> bool:
        return self.value >= self.limit if self.at_least else self.value <= self.limit

    def as_json(self) -> dict[str, object]:
        return vars(self) | {"met": self.met}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown, with the first column set left and the others right."""
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *rows])


def verdict_list(verdicts: Iterable[Verdict]) -> str:
    return "\n".join(
        f"- {'Met' if each.met else 'MISSED'}: {each.subject}: {each.measure} is "
        f"{round(each.value, 2):,g}{each.unit} (at {'least' if each.at_least else 'most'} "
        f"{each.limit:g}{each.unit})"
        for each in verdicts
    )


def setting() -> str:
    """Versions, hardware and load. Call it before the benchmark adds its own load."""
    return (
        f"Heliostat {version('heliostat')}, Ray {version('ray')}, grpcio {version('grpcio')}, "
        f"Python {platform.python_version()}, {platform.system()} {platform.machine()}; "
        f"{_processor()}, {psutil.cpu_count()} logical cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB; "
        f"load average {psutil.getloadavg()[0]:.1f} at the start."
    )


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or "unknown processor"
