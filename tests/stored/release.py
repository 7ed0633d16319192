"""The code of release 82c3320, which kept every file at the top of its state folder."""

import io
import os
import subprocess
import sys
import tarfile

from tests.support.programs import ROOT, missing

COMMIT = "82c3320"
_WRITE_EVERY_FORMAT = """
import sys
from pathlib import Path
import heliostat
from tests.stored.formats import FORMATS

assert Path(heliostat.__file__).is_relative_to(Path.cwd()), heliostat.__file__
places = {"operations.sqlite": "clusters", "record.json": "clusters/local/demo"}
for each in FORMATS:
    path = Path(sys.argv[1], places.get(each.file_name, ""), each.file_name)
    path.parent.mkdir(parents=True, exist_ok=True)
    each.write(path, each.contents[each.version])
"""


def check_out(folder):
    """Returns the variables with which Python imports the release's code, and not today's."""
    paths = ["libs", "services", "tests/stored"]
    archive = subprocess.run(["git", "archive", COMMIT, *paths], cwd=ROOT, capture_output=True)
    if archive.returncode:
        missing(f"fetch the commit {COMMIT} into this clone")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return {"PYTHONPATH": os.pathsep.join(str(folder / each) for each in paths[:2])}


def write_state_folder(code, state):
    """The release fills `state` with what `contents.py` describes."""
    env = os.environ | check_out(code)
    subprocess.run(
        [sys.executable, "-c", _WRITE_EVERY_FORMAT, state], cwd=code, env=env, check=True
    )
