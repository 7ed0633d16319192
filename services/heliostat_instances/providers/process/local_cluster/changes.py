"""Create, change and delete a cluster. These block, so the backend runs them in threads."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

from heliostat.errors import HeliostatError
from heliostat.files import open_private_log
from heliostat_instances.providers.process import children
from heliostat_instances.providers.process.local_cluster import launcher_file, view
from heliostat_instances.providers.process.local_cluster.folder import ClusterFolder
from heliostat_instances.providers.process.local_cluster.record import DamagedRecordError, Record

DETACH_TIMEOUT_S = 60.0


def create(folder: ClusterFolder, config: str, name_in_file: str) -> str:
    """Returns the cluster's mark, as soon as its supervisor runs."""
    file = launcher_file.parse(config)
    launcher_file.check_launchable(file)
    record = Record(create_time_s=time.time(), name_in_file=name_in_file, head=file.head)
    with folder.creating(file.text, record) as lock_fd:
        try:
            _start_supervisor(folder, lock_fd)
        except (OSError, subprocess.TimeoutExpired, HeliostatError) as error:
            delete(folder)
            raise HeliostatError(f"the cluster's supervisor did not start: {error}") from error
        return folder.mark()


def update(folder: ClusterFolder, config: str) -> str:
    """Returns the cluster's mark."""
    file = launcher_file.parse(config)
    launcher_file.check_same_cluster(file, folder.name, view.running_record(folder))
    folder.write_config(file.text)
    return folder.mark()


def delete(folder: ClusterFolder) -> list[int]:
    """Returns the ids of processes that have not ended yet. Without any, the cluster is gone."""
    children.require_ray("deleting a local cluster")
    from heliostat_instances.providers.process.local_cluster import cluster_processes

    # A newer format is refused, since its processes may have to be found in another way.
    with contextlib.suppress(DamagedRecordError):
        folder.read_record()
    folder.begin_deletion()
    mark = folder.mark()
    if mark and (left := cluster_processes.end(mark)):
        return [process.pid for process in left]
    folder.remove()
    return []


def _start_supervisor(folder: ClusterFolder, lock_fd: int) -> None:
    from heliostat_instances.providers.process.local_cluster.cluster_processes import (
        HUB_VARIABLE,
        MARK_VARIABLE,
    )

    # Those describe the creator's own Heliostat and Ray, and may hold their tokens.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("HELIOSTAT_", "RAY_"))}
    env[MARK_VARIABLE] = folder.mark()
    for name, value in os.environ.items():
        if name.startswith(HUB_VARIABLE) and value:
            env[name] = str(Path(value).absolute()) if name.endswith("_FILE") else value
    if search_path := env.get("PYTHONPATH"):
        entries = (str(Path(entry).absolute()) for entry in search_path.split(os.pathsep))
        env["PYTHONPATH"] = os.pathsep.join(entries)
    home = env.get("HOME", "")
    with open_private_log(folder.logs / "supervisor.log") as log:
        first = subprocess.run(
            [sys.executable, "-P", "-m", f"{__package__}.supervisor", str(folder.path)],
            env=env,
            # Tasks run there too, and the creator's own folder may be removed or unmounted.
            cwd=home if home and Path(home).is_dir() else "/",
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock_fd],
            start_new_session=True,
            timeout=DETACH_TIMEOUT_S,
        )
        if first.returncode:
            # The cluster's folder is about to be deleted, so the cause goes to our standard error.
            print(children.last_complaint(log.fileno()), file=sys.stderr)
            raise HeliostatError(f"it {children.describe_exit(first.returncode)}")
