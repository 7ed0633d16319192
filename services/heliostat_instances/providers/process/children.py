"""What it takes to run one of this package's programs in a child process."""

import importlib.util
import os
import re
import sys

from heliostat.errors import InvalidInputError

OFFLINE_SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name it applies on Linux too. At 1, Ray finds its own IP by looking up a route
    # to a public resolver.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}

# Exit codes by which a node's launcher says why Ray did not start, since its output is not shown.
NO_GCS, TOKEN_REFUSED = os.EX_UNAVAILABLE, os.EX_NOPERM

_TAIL_BYTES = 64 * 1024
_MAX_LINE = 400
# Ray's C++ processes start a line with `[date time LEVEL pid tid] (name) file.cc:line:`.
_NATIVE = re.compile(r"\[\d{4}-\S+ \S+ (?P<level>[A-Z]) \d+ \d+\] (\(\S+\) )?(\S+:\d+: )?")
_RAISED = re.compile(r"[\w.]*(Error|Exception): ")
_STACK_FRAME = re.compile(r"\s|\*\*\*|PC: |.*\[0x[0-9a-f]+\]|-+$")


def require_ray(user: str) -> None:
    """Check that children will find Ray, without loading it into this process."""
    absent = [name for name in ("ray", "psutil") if importlib.util.find_spec(name) is None]
    if absent:
        raise InvalidInputError(
            f"{user} needs {' and '.join(absent)}, which {sys.executable} cannot import. The "
            "container image has no Ray. Elsewhere, install Heliostat with its `ray` extra: run "
            "`pip install '.[ray]'` in its source folder"
        )


def command(program: str, *arguments: str) -> list[str]:
    # -P keeps a `ray.py` in the working folder from standing in for the real one.
    return [sys.executable, "-P", "-m", f"{__package__}.{program}", *arguments]


def describe_exit(returncode: int) -> str:
    if returncode < 0:
        return f"was killed by signal {-returncode}"
    return f"exited with code {returncode}"


def last_complaint(log_fd: int) -> str:
    """The line near the end of a log that best says why its writer failed, if any does.

    It may hold a secret, so it is only for the log's owner, and never for a status or an API.
    """
    start = max(0, os.fstat(log_fd).st_size - _TAIL_BYTES)
    lines = os.pread(log_fd, _TAIL_BYTES, start).decode(errors="replace").splitlines()
    complaint = ""
    native_seen = False
    for line in lines:
        if native := _NATIVE.match(line):
            native_seen = True
            text = line[native.end() :].strip()
            if native["level"] in "EC" and text and not _STACK_FRAME.match(text):
                complaint = text
        elif _RAISED.match(line) or not (native_seen or not line or _STACK_FRAME.match(line)):
            # Other plain lines after a native one are only the rest of its message.
            complaint = line
    return complaint[:_MAX_LINE]
