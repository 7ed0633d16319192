"""Asks the running sidecar which autoscaler it is, and whether that scales."""

import re

from google.protobuf import json_format
from lightkube.types import ExecResponse

from heliostat.api.autoscaler.v1.autoscaler_pb2 import Status
from heliostat.api.instances.v1.instances_pb2 import MODE_SHADOW
from heliostat.errors import UnavailableError
from heliostat_cli.commands.adopt.api import ClusterApi
from heliostat_cli.commands.adopt.cluster import HeadPod

# Only bash runs, since importing Ray a second time could take the container past its memory limit.
WHICH_SCRIPT = '[[ $(<"$(command -v ray)") == *"-m heliostat_"* ]]'
RAY_IS_SILENT = "Ray's autoscaler has logged no error, but no turn of its loop either"

_ADDRESS = '--address "${HELIOSTAT_ADDRESS:-${HELIOSTAT_LISTEN:-127.0.0.1:7460}}"'
# Both v1 and v2 log the first in each turn of their loop, and go on running after the second.
_RAY_TURN = "Fetched pod data"
_RAY_FAULT = re.compile(r"Traceback .*\n(?:[ \t].*\n)*(.*)|(The Ray head is not ready)")
# It lists the pods again before it launches, so two lines can come from one turn that then fails.
_RAY_TURNS = 3
# Long enough for the kubelet to stop it. It runs out if the command is interrupted.
_PAUSE = "30s"


async def runs_heliostat(api: ClusterApi, head: HeadPod) -> bool:
    return (await api.run(head, WHICH_SCRIPT)).exit_code == 0


async def heliostat_status(api: ClusterApi, head: HeadPod) -> Status:
    done = await api.run(head, f"heliostat status --output json {_ADDRESS}")
    try:
        return json_format.Parse(done.stdout or "", Status(), ignore_unknown_fields=True)
    except json_format.ParseError:
        raise _failure("status", done) from None


async def pause_heliostat(api: ClusterApi, head: HeadPod) -> None:
    done = await api.run(head, f"heliostat pause --for {_PAUSE} --reason unadopt {_ADDRESS}")
    if done.exit_code:
        raise _failure("pause", done)


async def heliostat_problem(api: ClusterApi, head: HeadPod) -> str:
    """Empty once Heliostat is healthy and the cluster's one autoscaler."""
    status = await heliostat_status(api, head)
    if status.standing.mode == MODE_SHADOW:
        return "Heliostat is in shadow mode, in which it changes nothing"
    if not status.healthy:
        return status.problem or "Heliostat is unhealthy"
    return status.standing.exclusion.message


async def ray_problem(api: ClusterApi, head: HeadPod) -> str:
    """Empty once Ray's loop turns without errors.

    Only its log can tell. The GCS discards the reports of a v2 autoscaler that has just begun.
    """
    log = await api.log(head)
    *_, fault = None, *_RAY_FAULT.finditer(log)
    if log.count(_RAY_TURN, fault.end() if fault else 0) >= _RAY_TURNS:
        return ""
    return f"Ray's autoscaler logs: {fault[1] or fault[2]}" if fault else RAY_IS_SILENT


def _failure(command: str, done: ExecResponse) -> UnavailableError:
    said = " ".join(str(done.stderr or "").split()).removeprefix("heliostat: ")
    return UnavailableError(f"`heliostat {command}` failed: {said}")
