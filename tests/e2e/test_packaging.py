"""Each way to install Heliostat runs the whole demo, from a folder outside the checkout.

Installing Ray is slow, so both tests use one new virtual environment, with the versions in
`constraints.txt` and without compiling. Whichever runs first installs every dependency that the
`ray` extra declares. Heliostat alone is uninstalled after each test, so the second installs that
anew and finds its dependencies in place. These tests need a package index.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import venv

import httpx2
import pytest

from tests.cli.processes import server
from tests.e2e.demo import check_full_run
from tests.support.programs import ROOT, missing

pytestmark = [pytest.mark.ray, pytest.mark.packaging, pytest.mark.timeout(900)]


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True)
    return folder


@pytest.fixture
def install(environment):
    """Installs a requirement, and returns the command and pip's record of where it came from."""

    def pip(*arguments):
        target = ("--python", environment / "bin" / "python")
        run(sys.executable, "-m", "pip", *target, *arguments, cwd=environment)

    def installing(requirement):
        command = environment / "bin" / "heliostat"
        assert not command.exists()
        pip("install", "--no-compile", "--constraint", ROOT / "constraints.txt", requirement)
        [origin] = environment.glob("lib/*/site-packages/heliostat-*.dist-info/direct_url.json")
        return command, json.loads(origin.read_text())

    yield installing
    pip("uninstall", "--yes", "heliostat")


def check_web_page(heliostat, folder):
    """The chart library comes from the wheel, and not from Plotly's package."""
    assert not list(heliostat.parents[1].glob("lib/*/site-packages/plotly*"))
    (site := folder / "site").mkdir()
    installed = {"program": [heliostat], "env": {"PYTHONPATH": "", "HELIOSTAT_TOKEN": "a-token"}}
    with (
        contextlib.chdir(folder),
        server(folder, "run", **installed) as api,
        server(site, "ui", "--address", api, **installed) as address,
        httpx2.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as client,
    ):
        [link] = re.findall(r"http://\S+link=\S+", (site / "output").read_text())
        page = client.get(link, follow_redirects=True).raise_for_status().text
        assert "Sign out" in page
        files = {
            name: client.get(url).raise_for_status().text
            for url, name in re.findall(r'"(/static/([^"?]+)[^"]*)"', page)
        }
    assert files["site.css"] == (ROOT / "services/heliostat_web/static/site.css").read_text()
    assert "plotly.js v" in files["plotly.min.js"][:100]


def test_wheel_serves_the_web_page_and_runs_the_demo(install, tmp_path):
    # This builds the wheel from the source archive, and so proves that complete as well.
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT, cwd=tmp_path)
    [wheel] = tmp_path.glob("dist/*.whl")
    heliostat, origin = install(f"{wheel}[ray]")
    assert origin["url"] == wheel.as_uri()
    (tmp_path / "web").mkdir()
    check_web_page(heliostat, tmp_path / "web")
    check_full_run(heliostat, tmp_path)


def test_install_from_git_runs_the_demo(install, tmp_path):
    if not (ROOT / ".git").exists():
        missing("this is not a git checkout")
    # The pip that comes with Python 3.11 refuses a named requirement whose URL has no host.
    url = ROOT.as_uri().replace("file://", "file://localhost", 1)
    heliostat, origin = install(f"heliostat[ray] @ git+{url}")
    assert origin["vcs_info"]["vcs"] == "git"
    check_full_run(heliostat, tmp_path)
