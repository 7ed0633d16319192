"""What importing `heliostat.client` gives to a type checker, and costs a process."""

import subprocess
import sys
from pathlib import Path

import pytest

import heliostat.client
from tests.support.programs import ROOT


@pytest.mark.slow
def test_strict_mypy_sees_real_types_through_the_installed_package(tmp_path):
    # Outside the checkout and without its config, the package counts only if it has `py.typed`.
    (tmp_path / "program.py").write_text(Path(__file__).with_name("typed_program.py").read_text())
    cache = f"--cache-dir={ROOT / '.mypy_cache' / 'as-installed'}"
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", cache, "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_package_loads_a_client_only_when_it_is_named():
    program = """
import sys, heliostat.client
print(sorted(m for m in sys.modules if m.startswith(("heliostat", "grpc", "google.protobuf"))))
from heliostat.client import Client
print([name for name in ("numpy", "pydantic", "ray", "typer", "yaml") if name in sys.modules])
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.splitlines() == ["['heliostat', 'heliostat.client']", "[]"]


def test_every_public_name_is_there_and_no_other():
    for name in heliostat.client.__all__:
        assert getattr(heliostat.client, name).__name__ == name
    assert not hasattr(heliostat.client, "Link")


@pytest.mark.parametrize("name", ["Client", "HubClient"])
def test_blocking_client_has_every_method_of_the_async_one(name):
    public = {x for x in vars(getattr(heliostat.client, f"Async{name}")) if not x.startswith("_")}
    assert public <= set(dir(getattr(heliostat.client, name)))
