"""Runs Python code in a process of its own, and reads what it prints."""

import contextlib
import subprocess
import sys


@contextlib.contextmanager
def python(code, *arguments, env=None):
    with subprocess.Popen(
        [sys.executable, "-u", "-c", code, *arguments],
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, *wanted):
    """The lines up to the point where each of `wanted` has been seen."""
    lines = []
    while not all(any(text in line for line in lines) for text in wanted):
        lines.append(process.stdout.readline())
        assert lines[-1], f"the output ended without {wanted}: {lines}"
    return lines
