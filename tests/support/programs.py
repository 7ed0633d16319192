"""Programs that some tests need and a developer's machine may lack."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def missing(why):
    """Skip the test, except in CI, where nothing may be missing."""
    if os.environ.get("CI"):
        pytest.fail(why)
    pytest.skip(why)


def program(name):
    path = shutil.which(name) or shutil.which(name, path=ROOT / ".tools" / "bin")
    if path is None:
        missing(f"{name} is not installed: micromamba create -p .tools -c conda-forge {name}")
    return path
