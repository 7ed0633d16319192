"""Where a cluster's files are in a state folder.

    STATE/kuberay_team_demo_1f0c93ab_UID/   one subfolder for each cluster
    STATE/journal.sqlite and the others     the files of a Heliostat that made no subfolders
    STATE/owner                             the subfolder's name of the cluster that wrote those

A subfolder's name follows from its cluster alone, so finding it needs no lock and no free space.
"""

import contextlib
import fcntl
from pathlib import Path

import structlog

from heliostat.disk import StateFile
from heliostat.storage import is_in_use

log = structlog.get_logger()

OWNER_FILE = "owner"


def read_name(path: Path) -> str:
    """The subfolder's name that the file holds. Empty if there is no such file."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def owner_of(top: Path) -> str:
    return read_name(top / OWNER_FILE)


def folder_of(top: Path, name: str) -> Path:
    return top if owner_of(top) == name else top / name


def holds_databases(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return any((folder / name).exists() for name in ("journal.sqlite", "history.sqlite"))
    return False


def is_up_for_claim(top: Path, name: str) -> bool:
    """Whether the top has files with no known owner, and the cluster has none of its own."""
    return holds_databases(top) and not owner_of(top) and not holds_databases(top / name)


def claim(top: Path, name: str) -> Path:
    """Returns the cluster's folder. Of two that claim the top at once, the first gets it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            fcntl.flock(stack.enter_context((top / "owner.lock").open("w")), fcntl.LOCK_EX)
        if owner_of(top):
            return folder_of(top, name)
        StateFile(top / OWNER_FILE).store(f"{name}\n".encode())
        return top


def latest_name(top: Path, stem: str) -> str:
    """Of the clusters whose names begin with `stem`, the one whose subfolder is the newest."""
    with contextlib.suppress(OSError, ValueError):
        locks = top.glob(f"{stem}_*/journal.lock")
        return max(locks, key=lambda lock: lock.stat().st_mtime).parent.name
    return owner if (owner := owner_of(top)).startswith(f"{stem}_") else stem


def namesakes(top: Path, name: str) -> list[Path]:
    """The folders of the other RayClusters that have had this one's name, the newest first."""
    stem = f"{name.rpartition('_')[0]}_"
    with contextlib.suppress(OSError):
        locks = [each for each in top.glob(f"{stem}*/ledger.lock") if each.parent.name != name]
        locks.sort(key=lambda lock: -lock.stat().st_mtime)
        at_top = (owner := owner_of(top)).startswith(stem) and owner != name
        return [each.parent for each in locks] + [top] * at_top
    return []


def take_over(source: Path, target: Path) -> None:
    """Move what was stored before the cluster's name was known, unless that would replace files."""
    with contextlib.suppress(OSError):
        files = list(source.iterdir())
        if any(is_in_use(each) or (target / each.name).exists() for each in files):
            return
        if target.exists():
            for each in files:
                each.rename(target / each.name)
            source.rmdir()
        else:
            source.rename(target)
        log.info("state_moved", source=str(source), target=str(target))
