"""Finds in Serve's checkpoint which job deployed each application.

Nothing else in the GCS says so: replicas carry the job that started Serve's controller, and Serve
turns task events off for that controller.

The checkpoint is a pickle that holds users' code and secrets. It is never unpickled. Its opcodes
are only parsed, so nothing is imported or called, and only names and job ids are kept.
"""

import pickletools
import re

from heliostat.errors import UnavailableError
from heliostat.pacing import Pacer
from heliostat_state import keys
from heliostat_state.gcs.client import GcsClient

# A controller that was killed leaves its checkpoint, and the next may use another key.
MAX_CHECKPOINTS = 4

_JOB_ID = re.compile("[0-9a-f]{8}")


async def read_deployer_ids(client: GcsClient, pacer: Pacer) -> dict[str, bytes]:
    """By application. The id is empty if Serve does not know it, or checkpoints disagree."""
    prefix = keys.SERVE_CHECKPOINTS
    names = await pacer.wait_for(client.list_keys(prefix))
    names = [each for each in names if each.endswith(keys.SERVE_APPLICATIONS_SUFFIX)]
    if len(names) > MAX_CHECKPOINTS:
        raise UnavailableError(f"the GCS has the checkpoints of {len(names)} Serve controllers")
    found: dict[str, bytes] = {}
    for name in names:
        if data := await pacer.wait_for(client.get(keys.Key(name, prefix.namespace))):
            for app, state in _fields(await _outline(data, pacer)).items():
                job_id = _deployer_id(_fields(state))
                found[app] = job_id if found.get(app, job_id) == job_id else b""
    return found


def _deployer_id(app: dict[str, object]) -> bytes:
    if app.get("code_version") is not None:
        # It came from a config file. The controller built it, and wrote down its own job.
        return b""
    deployments = _fields(app.get("deployment_infos")).values()
    job_id = _fields(next(iter(deployments), None)).get("deployer_job_id")
    return bytes.fromhex(job_id) if isinstance(job_id, str) and _JOB_ID.fullmatch(job_id) else b""


def _fields(value: object) -> dict[str, object]:
    return value if isinstance(value, dict) else {}


async def _outline(data: bytes, pacer: Pacer) -> object:
    """The pickle's strings and dicts. An object becomes its attributes, and all else is empty."""
    stack: list[object] = []
    memo: list[object] = []
    marks: list[int] = []
    try:
        async for opcode, argument, _ in pacer.each(pickletools.genops(data)):
            if opcode.name == "MARK":
                marks.append(len(stack))
            elif opcode.name == "MEMOIZE":
                memo.append(stack[-1])
            elif opcode.name in ("BINGET", "LONG_BINGET") and isinstance(argument, int):
                stack.append(memo[argument])
            elif opcode.name != "STOP":
                before, start = opcode.stack_before, len(stack) - len(opcode.stack_before)
                if pickletools.markobject in before:
                    start = marks.pop() - before.index(pickletools.markobject)
                stack[start:] = _results(opcode, argument, stack[start:])
        (whole,) = stack
    except (ValueError, IndexError):
        # The error's text could quote the checkpoint.
        raise UnavailableError("Serve's checkpoint has a form that is not known") from None
    return whole


def _results(opcode: pickletools.OpcodeInfo, argument: object, taken: list[object]) -> list[object]:
    if opcode.name in ("SETITEM", "SETITEMS"):
        pairs = zip(taken[1::2], taken[2::2], strict=True)
        _fields(taken[0]).update((key, value) for key, value in pairs if isinstance(key, str))
        return taken[:1]
    if opcode.name == "BUILD":
        return taken[1:]
    if opcode.name == "NONE" or opcode.stack_after == [pickletools.pyunicode]:
        return [argument]
    return [{} for _ in opcode.stack_after]
