"""An instance's files in the log folder: its log, and a note of how it ended.

They only explain. Any of them may be missing, and no error here stops the provider.
"""

import contextlib
import json
from collections.abc import Collection
from pathlib import Path

from heliostat_instances.providers.process.process_tag import ProcessTag

KEPT_LOGS = 50
"""How many logs of removed instances stay, for a look at what went wrong."""


def log_path(marker: ProcessTag) -> Path:
    return Path(marker.log_dir, f"{marker.instance_id}.log")


def exit_path(marker: ProcessTag) -> Path:
    return Path(marker.log_dir, f"{marker.instance_id}.exit")


def write_exit(marker: ProcessTag, detail: str) -> None:
    with contextlib.suppress(OSError):
        exit_path(marker).write_text(json.dumps({"marker": marker.encode(), "detail": detail}))


def read_exit(path: Path) -> tuple[ProcessTag, str] | None:
    try:
        note = json.loads(path.read_text())
        marker, detail = ProcessTag.decode(note["marker"]), str(note["detail"])
    except (OSError, ValueError, TypeError, KeyError):
        return None
    # The folder may have been moved since the note was written.
    return marker and (marker._replace(log_dir=str(path.parent)), detail)


def find_exits(log_dir: Path, known: Collection[str]) -> list[tuple[ProcessTag, str]]:
    """The notes on instances other than the `known` ones."""
    with contextlib.suppress(OSError):
        paths = [path for path in log_dir.glob("*.exit") if path.stem not in known]
        return [note for path in paths if (note := read_exit(path))]
    return []


def delete_exit(marker: ProcessTag) -> None:
    with contextlib.suppress(OSError):
        exit_path(marker).unlink()


def prune(log_dir: Path, listed: Collection[str]) -> None:
    """Delete the files of instances that are no longer listed, except for the newest."""
    with contextlib.suppress(OSError):
        logs = [path for path in log_dir.glob("node-*.log") if path.stem not in listed]
        for path in sorted(logs, key=lambda path: path.stat().st_mtime)[:-KEPT_LOGS]:
            path.unlink(missing_ok=True)
            path.with_suffix(".exit").unlink(missing_ok=True)
