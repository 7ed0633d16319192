"""What the pages on the API show is taken from them and run."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from heliostat import errors
from heliostat.rpc.errors import code_of
from tests.cli.processes import environment
from tests.clients.played import EXAMPLE, played_server
from tests.support.programs import ROOT, program

ADDRESS = "127.0.0.1:7460"
RETRY_S = 0.5


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def exchanges():
    """Each command, which runs on while a quote is open, with the lines shown after it."""
    for block in blocks("grpcurl.md", "console"):
        yield from re.findall(r"^\$ ((?:[^'\n]|'[^']*')*)\n((?:[^$].*\n)+)", block, re.M)


def includes(answer, shown):
    """What is shown as empty must be so."""
    if isinstance(shown, dict) and shown:
        return all(key in answer and includes(answer[key], each) for key, each in shown.items())
    if isinstance(shown, list) and shown:
        return all(any(includes(item, each) for item in answer) for each in shown)
    return answer == shown


def agrees(done, shown):
    def holds(line):
        if not line.startswith("{"):
            return line in done.stdout + done.stderr
        first = done.stdout and json.JSONDecoder().raw_decode(done.stdout)[0]
        return first != "" and includes(first, json.loads(line))

    shows_failure = "Code: " in shown or "Unauthenticated" in shown
    return bool(done.returncode) == shows_failure and all(map(holds, shown.splitlines()))


def test_every_command_gets_the_answer_that_is_shown(tmp_path):
    start, set_up = blocks("grpcurl.md", "sh")
    folder = EXAMPLE.relative_to(ROOT)
    assert start.startswith(f"PYTHONPATH={folder} heliostat run --config {folder}/cluster.yaml ")
    commands = list(exchanges())
    assert len(commands) == "".join(blocks("grpcurl.md", "console")).count("$ ") > 15
    [heartbeat] = (command for command, _ in commands if "/Heartbeat" in command)
    folders = [str(Path(each).parent) for each in (sys.executable, program("grpcurl"))]
    path = os.pathsep.join([*folders, os.environ["PATH"]])
    with played_server(tmp_path) as address:

        def run(command):
            script = ["bash", "-c", set_up.replace(ADDRESS, address) + command]
            env = environment({"PATH": path})
            return subprocess.run(script, env=env, capture_output=True, text=True, timeout=60)

        has_head = False
        for command, shown in commands:
            # An answer may be a round behind. Each attempt is a process, so they are spaced out.
            deadline = time.monotonic() + 45
            while not agrees(done := run(command), shown):
                assert time.monotonic() < deadline, f"{command}\n{done.stdout}{done.stderr}"
                time.sleep(RETRY_S)
                if has_head:
                    run(heartbeat)
            has_head |= command == heartbeat

        sample, _ = blocks("api.md", "python")
        run(heartbeat)
        env = environment({"HELIOSTAT_ADDRESS": address})
        printed = subprocess.check_output([sys.executable, "-c", sample], env=env, text=True)
    assert printed.splitlines()[1:] == ["1.2", "3 instances"]


def test_table_of_errors_is_the_codes():
    listed = re.findall(r"^\| `([A-Z_]+)` \| `(\w+)`", (ROOT / "docs" / "api.md").read_text(), re.M)
    kinds = {name: kind for name, kind in vars(errors).items() if name.endswith("Error")}
    del kinds["HeliostatError"]
    assert set(listed) == {(code_of(kind()).name, name) for name, kind in kinds.items()}


def test_reference_has_every_method_and_no_two_headings_share_an_anchor():
    page = (ROOT / "docs" / "api-reference.md").read_text()
    protos = "".join(path.read_text() for path in (ROOT / "protos").rglob("*.proto"))
    methods = re.findall(r"^ *rpc (\w+)", protos, re.M)
    assert methods
    assert [name for name in methods if f"\n| `{name}` | " not in page] == []
    headings = re.findall("^#+ (.*)", page.lower(), re.M)
    assert len(headings) == len(set(headings))
    assert all(re.fullmatch("[a-z0-9 ]+", heading) for heading in headings)
