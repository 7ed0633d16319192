"""The small JSON file in which a provider keeps what is under way, for whoever follows a crash."""

from pathlib import Path
from typing import TypeVar

import msgspec

from heliostat.errors import HeliostatError, InvalidInputError

T = TypeVar("T")


class UnreadableError(HeliostatError):
    """Scaling can go on without the file, unlike with one that a newer Heliostat wrote."""


class _AnyVersion(msgspec.Struct):
    version: int


def read_kept(path: Path, kind: type[T], known_version: int) -> T | None:
    """None if there is no such file."""
    try:
        raw = path.read_bytes()
        if (version := msgspec.json.decode(raw, type=_AnyVersion).version) > known_version:
            raise InvalidInputError(
                f"{path} has version {version}, and this Heliostat knows up to {known_version}; "
                "upgrade Heliostat, or move the file away"
            )
        return msgspec.json.decode(raw, type=kind)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UnreadableError(f"cannot read {path} ({error.strerror})") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UnreadableError(f"{path} is damaged ({error})") from error
