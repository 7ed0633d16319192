"""The logging flags of Ray's `monitor.py`."""

import json
import os
import pty
import re
import subprocess

import pytest

from heliostat.rpc.default_token import token_path
from tests.cli.processes import COMMAND, environment, server
from tests.support.waiting import wait_until


def run_and_stop(folder, *flags):
    with server(folder, "run", *flags):
        pass
    return (folder / "output").read_text()


def test_logs_are_json_lines_when_not_on_a_terminal(tmp_path):
    lines = [json.loads(line) for line in run_and_stop(tmp_path).splitlines()]
    assert [each["event"] for each in lines] == ["starting", "listening", "stopped"]
    assert {"level", "timestamp", "address"} <= lines[1].keys()


@pytest.mark.slow
def test_first_line_says_where_the_token_came_from(tmp_path, tmp_path_factory):
    def source(*flags):
        folder = tmp_path_factory.mktemp("server")
        return json.loads(run_and_stop(folder, *flags).splitlines()[0])["token_from"]

    assert source() == str(token_path())
    given = tmp_path / "given"
    given.write_text("ab" * 32)
    assert source(f"--token-file={given}") == str(given)


def test_logs_are_columns_on_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "serve", "state", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stderr=theirs, env=environment({"NO_COLOR": "1"})) as process:
        os.close(theirs)
        with os.fdopen(ours) as terminal:
            first = terminal.readline()
            process.terminate()
            process.wait(60)
    assert re.match(r"\S+ \[info +\] starting +gcs_address=None", first)


def test_format_is_pythons_and_names_the_place_that_logged(tmp_path):
    layout = "%(levelname)s %(filename)s:%(lineno)s -- %(message)s"
    lines = run_and_stop(tmp_path, f"--logging-format={layout}").splitlines()
    assert re.fullmatch(r"INFO server\.py:\d+ -- listening address='127.*", lines[1])


def test_level_hides_what_is_below_it(tmp_path):
    assert run_and_stop(tmp_path, "--logging-level=warning") == ""


@pytest.mark.slow
def test_logs_dir_takes_the_log_unless_the_file_name_is_empty(tmp_path):
    assert run_and_stop(tmp_path, f"--logs-dir={tmp_path}") == ""
    assert "listening" in (tmp_path / "monitor.log").read_text()
    assert "listening" in run_and_stop(tmp_path, f"--logs-dir={tmp_path}", "--logging-filename=")


def test_log_file_rotates(tmp_path):
    rotation = ["--logging-rotate-bytes=10", "--logging-rotate-backup-count=1"]
    run_and_stop(tmp_path, f"--logs-dir={tmp_path}", "--logging-filename=h.log", *rotation)
    assert sorted(path.name for path in tmp_path.glob("h.log*")) == ["h.log", "h.log.1"]
    assert "stopped" in (tmp_path / "h.log").read_text()


def test_standard_streams_are_redirected_and_rotated(tmp_path):
    flags = [f"--stdout-filepath={tmp_path}/out", f"--stderr-filepath={tmp_path}/err"]
    with server(tmp_path, "run", *flags, "--logging-rotate-bytes=10"):
        wait_until((tmp_path / "err.1").exists, "a rotation")
    assert "stopped" in "".join(path.read_text() for path in tmp_path.glob("err*"))
    assert ((tmp_path / "output").read_text(), (tmp_path / "out").read_text()) == ("", "")
