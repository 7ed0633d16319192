"""What a kubelet makes of a container's spec, and the sidecar run as that container."""

import contextlib
import os
import re
import subprocess
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path

from heliostat_instances.providers.process import process_tree
from tests.kubernetes.manifests import Manifest

SHIM_FOLDER = Path(__file__).parents[2] / "deploy" / "image"
STOP_TIMEOUT_S = 25


def environment(pod: Manifest, container: Manifest) -> dict[str, str]:
    """Without the variables that come from Secrets."""
    metadata = pod["metadata"]
    fields = {f"metadata.{name}": metadata[name] for name in ("name", "namespace")}
    fields |= {f"metadata.labels['{key}']": value for key, value in metadata["labels"].items()}
    return {
        each["name"]: fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        if "valueFrom" in each
        else each.get("value", "")
        for each in container["env"]
        if "secretKeyRef" not in each.get("valueFrom", {})
    }


@contextlib.contextmanager
def sidecar(
    head_pod: Manifest, surroundings: Mapping[str, str], log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """Run the autoscaler container's command. Of our variables it gets only PYTHONPATH."""
    (container,) = (c for c in head_pod["spec"]["containers"] if c["name"] == "autoscaler")
    path = os.pathsep.join([str(SHIM_FOLDER), sysconfig.get_path("scripts"), os.defpath])
    own = str(log.parent)
    env = {"PATH": path, "HOME": own, "TMPDIR": own, "RAY_TMPDIR": own, **surroundings}
    env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
    env |= environment(head_pod, container)
    command = [
        re.sub(r"\$\((\w+)\)", lambda match: env.get(match[1], match[0]), word)
        for word in container["command"] + container["args"]
    ]
    with log.open("ab") as output:
        process = subprocess.Popen(
            command,
            env=env,
            cwd=own,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        end(process)


def end(leader: subprocess.Popen[bytes]) -> None:
    """SIGTERM to a session's leader, then SIGKILL to whatever is left of the session."""
    if leader.returncode is None:
        members = process_tree.session_members(leader.pid)
        entry = [process for process in members if process.pid == leader.pid]
        process_tree.terminate(entry)
        process_tree.wait_for_end(entry, STOP_TIMEOUT_S)
        process_tree.kill_all(
            lambda: process_tree.with_descendants(process_tree.session_members(leader.pid))
        )
        leader.wait()
