"""A small file system that can really be filled, in a mount namespace of its own."""

import contextlib
import errno
import itertools
import shutil
import subprocess
from pathlib import Path

from tests.support.programs import missing


class Disk:
    """Programs that are started with `prefix` find it at `path`. The test finds it at `outside`."""

    def __init__(self, path, holder):
        self.path = path
        self.outside = Path(f"/proc/{holder}/root{path}")
        self.prefix = ["nsenter", f"--target={holder}", "--user", "--mount"]
        self.prefix += ["--preserve-credentials", f"--wd={Path.cwd()}"]

    def fill(self, *, inodes):
        """With `inodes`, not even an empty file or a folder can be made afterwards."""
        filler = self.outside / "filler"
        filler.mkdir(exist_ok=True)
        with _until_full(), (filler / "blocks").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        if inodes:
            with _until_full():
                for number in itertools.count():
                    (filler / str(number)).touch()

    def free(self):
        shutil.rmtree(self.outside / "filler")


@contextlib.contextmanager
def _until_full():
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise


@contextlib.contextmanager
def small_disk(path):
    path.mkdir()
    mount = 'mount -t tmpfs -o size=8m,nr_inodes=200 tmpfs "$0" && echo mounted && exec cat'
    if not shutil.which("unshare"):
        missing("install util-linux, on Linux")
    with subprocess.Popen(
        ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as holder:
        if not holder.stdout.readline():
            missing("allow user namespaces, in which a tmpfs can be mounted")
        yield Disk(path, holder.pid)
