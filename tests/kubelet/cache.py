"""What is slow to fetch, kept in `.kubelet-cache`. Checkouts can share one through a link."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import subprocess

from tests.kubelet import host
from tests.support.programs import ROOT

FOLDER = (ROOT / ".kubelet-cache").resolve()
PACKAGES = (
    "buildah",
    "containerd",
    "containernetworking-plugins",
    "debootstrap",
    "iproute2",
    "runc",
    "wget",
)
# apt keeps a log, and its hooks keep caches and time stamps.
_PRIVATE = host.after(
    "for to in /var/cache /var/lib/apt /var/log; do mount -t tmpfs tmpfs $to; done"
)


def run(*command, **options):
    """Returns what the command prints. If it fails, the error has all its output."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


def named(name, recipe):
    """A name that changes when the recipe does."""
    return f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"


@contextlib.contextmanager
def locked():
    FOLDER.mkdir(exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def debian_programs():
    """A folder with `PACKAGES` and the libraries that this machine lacks for them.

    They are unpacked and not installed, so no service starts and apt's own state is untouched.
    """
    unpacked, apt = FOLDER / named("debian", PACKAGES), FOLDER / "apt"
    with locked():
        if not unpacked.exists():
            shutil.rmtree(apt, ignore_errors=True)
            for part in ("lists", "archives"):
                (apt / part / "partial").mkdir(parents=True)
            settings = (f"Dir::State::lists={apt}/lists", f"Dir::Cache={apt}", "Debug::NoLocking=1")
            settings += (f"Dir::Log={apt}",)
            apt_get = [*_PRIVATE, "apt-get", "--yes", *(f"--option={each}" for each in settings)]
            run(*apt_get, "update")
            only = ("--download-only", "--reinstall", "--no-install-recommends")
            run(*apt_get, "install", *only, *PACKAGES)
            for package in apt.glob("archives/*.deb"):
                run("dpkg", "-x", package, apt / "unpacked")
            (apt / "unpacked").rename(unpacked)
            shutil.rmtree(apt)
    return unpacked


def environment(debian):
    """The variables with which the unpacked programs run."""
    programs = [debian / "usr/bin", debian / "usr/sbin", debian / "bin"]
    libraries = [*debian.glob("usr/lib/*-linux-gnu"), *debian.glob("lib/*-linux-gnu")]
    return {
        "PATH": ":".join([*map(str, programs), "/usr/sbin:/usr/bin:/sbin:/bin"]),
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
    }
