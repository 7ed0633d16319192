"""The token that a server makes when it is given none, and that the same user's clients find.

It is kept in `~/.local/state/heliostat/token`, and never in the state folder, which other
containers of a pod may share. A pod often has no home that can be written, and a disk may be
full. So a server also holds the token in a file in memory, which Linux shows under `/proc` to the
same user only.
"""

import contextlib
import fcntl
import hashlib
import hmac
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

_TOKEN_BYTES = 32


def token_path() -> Path:
    # Unlike `pathlib`, `os.path` does not raise for a user who has no home.
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(home, "heliostat", "token")


def stored_token() -> str | None:
    return _read(token_path())


def token_file_problem() -> str | None:
    """Why a file that is there cannot be used. A server replaces such a file."""
    if os.access(token_path(), os.F_OK) and stored_token() is None:
        return f"{token_path()} is damaged, or other users can read or write it"
    return None


def find_token() -> str | None:
    return stored_token() or _find_in_memory()


def make_token() -> str:
    """Servers of one user share a token, even if they start at the same moment."""
    held = _new_memory_file()
    # Of any two servers, the later one sees the other's file, so both need the lock on that.
    with _locked(_memory_files()):
        token = find_token() or secrets.token_hex(_TOKEN_BYTES)
        with contextlib.suppress(OSError):
            _store(token_path(), token)
        token = stored_token() or token
        if held is not None:
            os.write(held, token.encode())
    return token


def stored_secret(path: Path) -> str | None:
    """Another secret that is kept as the token is, and made if need be. None if it cannot be."""
    if _read(path) is None:
        with contextlib.suppress(OSError):
            _store(path, secrets.token_hex(_TOKEN_BYTES))
    return _read(path)


def read_only_token(token: str) -> str:
    """The full token cannot be worked out from it, since that is random."""
    return hmac.new(token.encode(), b"read-only", hashlib.sha256).hexdigest()


def _read(path: Path) -> str | None:
    """None for a file that is damaged, or that another user could have read or written."""
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        secret = bytes.fromhex(file.read(4 * _TOKEN_BYTES).decode())
        is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o077
        if is_private and len(secret) == _TOKEN_BYTES:
            return secret.hex()
    return None


def _store(path: Path, token: str) -> None:
    if not path.is_absolute():
        return
    if path.exists() and _read(path) is None:
        path.unlink()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
        print(token, file=file, flush=True)
        # Unlike a rename, a link fails if another server has stored its token meanwhile.
        os.link(file.name, path)


def _memory_name() -> str:
    return f"heliostat-token-{hashlib.sha256(bytes(token_path())).hexdigest()[:16]}"


def _new_memory_file() -> int | None:
    """The file stays open until the process ends."""
    with contextlib.suppress(OSError, AttributeError):
        held = os.memfd_create(_memory_name())
        os.fchmod(held, 0o600)
        return held
    return None


def _find_in_memory() -> str | None:
    return next(filter(None, map(_read, _memory_files())), None)


def _memory_files() -> list[Path]:
    """Those of this user's running servers, in an order that is the same for every caller."""
    link, found = f"/memfd:{_memory_name()} (deleted)", {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            # A Ray head has hundreds of other processes, with many open files each.
            is_own = process.name == str(os.getpid())
            if not is_own and b"heliostat" not in (process / "cmdline").read_bytes():
                continue
            for path in (process / "fd").iterdir():
                with contextlib.suppress(OSError):
                    if str(path.readlink()) == link and path.stat().st_uid == os.geteuid():
                        found[path.stat().st_ino] = path
    return [found[inode] for inode in sorted(found)]


@contextlib.contextmanager
def _locked(paths: list[Path]) -> Iterator[None]:
    with contextlib.ExitStack() as files:
        for path in paths:
            with contextlib.suppress(OSError):
                fcntl.flock(files.enter_context(path.open("rb")), fcntl.LOCK_EX)
        yield
