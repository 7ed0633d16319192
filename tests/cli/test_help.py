"""The manners of the command line: help, completion, and failures that are not our own."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from heliostat_cli import main
from tests.cli.processes import COMMAND, environment, heliostat
from tests.support.ports import free_address
from tests.support.programs import ROOT


def tree(command, words=()):
    yield " ".join(("heliostat", *words)), command
    for name, inner in getattr(command, "commands", {}).items():
        yield from tree(inner, (*words, name))


COMMANDS = dict(tree(typer.main.get_command(main.app)))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_whose_flags_exist(name):
    command = COMMANDS[name]
    examples = command.help.partition("Example")[2].replace("\\\n", "")
    calls = re.findall(rf"{name}\b([^|\n]*)", examples)
    assert calls
    flags = {flag for each in command.params for flag in each.opts}
    assert hasattr(command, "commands") or set(re.findall(r"--[a-z-]+", " ".join(calls))) <= flags


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    imported = {line.rpartition("|")[2].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"google", "grpc", "numpy", "pydantic", "ray", "rich", "yaml"}


def test_bash_completes_commands_and_flags():
    script = r"""
        eval "$(_HELIOSTAT_COMPLETE=source_bash heliostat)"
        offer() {
            COMP_WORDS=(heliostat "$@") COMP_CWORD=$#
            $(complete -p heliostat | sed 's/.*-F \([^ ]*\).*/\1/') heliostat
            echo "${COMPREPLY[*]}"
        }
        offer st; offer cluster cr; offer why --si
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", script], capture_output=True, text=True, env=environment({"PATH": path})
    )
    assert done.stdout.splitlines() == ["status", "create", "--since"], done.stderr


@pytest.mark.parametrize(
    "words",
    [
        *("status", "why", "why --since 1h", "top", "cost", "snapshot", "shadow", "pause"),
        *("resume", "llm list", "llm remove app", "llm record examples/llm/serve.yaml"),
        *("cluster list", "cluster get a", "cluster delete a", "cluster update a --max-workers 1"),
        "cluster create --file examples/cluster.yaml",
    ],
)
def test_unreachable_server_is_one_line(words, monkeypatch, capsys):
    address = free_address()
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("GRPC_VERBOSITY", "NONE")
    monkeypatch.setattr("heliostat.rpc.channel.ATTEMPTS", 1)
    monkeypatch.setattr(sys, "argv", ["heliostat", *shlex.split(words), "--address", address])
    with pytest.raises(SystemExit) as ending:
        main.main()
    out, err = capsys.readouterr()
    assert (ending.value.code, out) == (1, "")
    assert re.fullmatch(f"heliostat: cannot reach .* at {address}: connection refused\n", err)


@pytest.mark.parametrize(
    "words", ["--version", "check examples/cluster.yaml", "check examples/cluster.yaml -o json"]
)
def test_closed_pipe_is_not_reported(words):
    reader, writer = os.pipe()
    os.close(reader)
    env = environment({"PYTHONUNBUFFERED": ""})
    with os.fdopen(writer) as pipe:
        done = subprocess.run(
            [*COMMAND, *words.split()], stdout=pipe, stderr=subprocess.PIPE, cwd=ROOT, env=env
        )
    assert (done.returncode, done.stderr) == (1, b"")


def test_range_that_runs_backwards_is_bad_input():
    done = heliostat("why", "--since", "1h", "--at", "2h", "--address", free_address())
    assert (done.returncode, done.stderr) == (2, "heliostat: --since must be before --at\n")
