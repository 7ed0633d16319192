"""A cluster's instances: list them, start them, end them. Every call here blocks."""

import contextlib
import hashlib
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import psutil
import structlog

from heliostat.errors import InvalidInputError, StaleError, UnavailableError
from heliostat.model.provider import Change, Observation, ObservedInstance, Phase
from heliostat.model.spec import ClusterSpec
from heliostat.rpc.address import Address
from heliostat_instances.providers.process import keeper, node_files, process_tree
from heliostat_instances.providers.process.lock_file import LockFile, lock_path, locked
from heliostat_instances.providers.process.process_scan import Found, ProcessTable, cluster_key
from heliostat_instances.providers.process.process_tag import ProcessTag
from heliostat_instances.providers.process.spawn import Spawner, check_launchable

log = structlog.get_logger()

KILL_AFTER_S = keeper.GRACE_S + 2
"""A keeper ends its own node. This is for one that is stuck or gone."""
NO_EXIT_NOTE = "the node's processes have ended and left no exit code"


class LocalNodes:
    def __init__(
        self, cluster_name: str, gcs: Address, log_dir: Path, env: Mapping[str, str]
    ) -> None:
        self._key = cluster_key(cluster_name, gcs)
        self._log_dir = log_dir
        self._lock_path = lock_path(self._key)
        self._table = ProcessTable(self._key)
        self._spawner = Spawner(self._key, gcs, log_dir, env)
        self._markers: dict[str, ProcessTag] = {}
        self._exits: dict[str, str] = {}
        self._enders: dict[str, threading.Thread] = {}
        self._running: dict[str, Found] = {}

    def observe(self) -> tuple[Observation, list[psutil.Process]]:
        """The observation, and for each instance one process that has to end before it can."""
        with self._locked() as lock_file:
            observation = self._observe(lock_file)
            running = self._running.values()
            return observation, [found.anchors[0] for found in running if found.anchors]

    def apply(
        self, change: Change, spec: ClusterSpec, wanted: Callable[[], bool]
    ) -> dict[str, str]:
        """Starts no further instance once `wanted` is false."""
        with self._locked() as lock_file:
            before = self._observe(lock_file)
            if change.revision != before.revision:
                raise StaleError("the cluster's node processes have changed since they were listed")
            remove = [
                instance
                for instance in before.instances
                if instance.phase is not Phase.DELETING
                and (group := change.groups.get(instance.node_type))
                and instance.id in group.remove
            ]
            kept = Counter(before.targets) - Counter(instance.node_type for instance in remove)
            short = Counter({name: group.target for name, group in change.groups.items()}) - kept
            if not (remove or short):
                return {}
            self._remove(lock_file, [instance.id for instance in remove])
            failures = {}
            for name, count in short.items():
                try:
                    self._launch(lock_file, spec, name, count, wanted)
                except (InvalidInputError, OSError, ValueError) as error:
                    failures[name] = f"cannot start a node of type {name!r}: {error}"
            return failures

    def remove_all(self) -> bool:
        """Begin to remove every instance. True once there is none."""
        with self._locked() as lock_file:
            instances = self._observe(lock_file).instances
            if staying := [i.id for i in instances if i.phase is not Phase.DELETING]:
                self._remove(lock_file, staying)
            return not instances

    def release(self) -> None:
        """Leave no file behind for a cluster that has no instances."""
        with self._locked() as lock_file:
            if not self._observe(lock_file).instances:
                lock_file.delete()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[LockFile]:
        """The file lock keeps this object's threads apart too."""
        try:
            with locked(self._lock_path) as lock_file:
                yield lock_file
        except OSError as error:
            raise UnavailableError(f"cannot manage local node processes: {error}") from error

    def _observe(self, lock_file: LockFile) -> Observation:
        self._running = self._table.scan()
        for instance_id, found in self._running.items():
            self._markers.setdefault(instance_id, found.marker)
        # After the scan, because a keeper writes its note before it ends.
        for marker, detail in node_files.find_exits(self._log_dir, self._markers):
            if marker.cluster_key == self._key:
                self._markers[marker.instance_id] = marker
                self._exits[marker.instance_id] = detail
        self._forget(
            [i for i in self._markers if i in lock_file.removed and i not in self._running]
        )
        self._end(
            found
            for instance_id, found in self._running.items()
            if instance_id in lock_file.removed or not found.anchors
        )
        markers = sorted(self._markers.values(), key=lambda m: (m.create_time_s, m.instance_id))
        instances = tuple(self._describe(m, m.instance_id in lock_file.removed) for m in markers)
        counted = [instance for instance in instances if instance.phase is not Phase.DELETING]
        content = " ".join([lock_file.generation, *(instance.id for instance in counted)])
        return Observation(
            revision=hashlib.sha256(content.encode()).hexdigest()[:16],
            instances=instances,
            targets=dict(Counter(instance.node_type for instance in counted)),
        )

    def _describe(self, marker: ProcessTag, removed: bool) -> ObservedInstance:
        found = self._running.get(marker.instance_id)
        if removed:
            phase, detail = Phase.DELETING, ""
        elif found and found.anchors:
            phase, detail = Phase.UP, ""
        else:
            if marker.instance_id not in self._exits:
                note = node_files.read_exit(node_files.exit_path(marker))
                self._exits[marker.instance_id] = note[1] if note else NO_EXIT_NOTE
            phase, detail = Phase.EXITED, self._exits[marker.instance_id]
        return ObservedInstance(
            id=marker.instance_id,
            node_type=marker.node_type,
            phase=phase,
            create_time_s=marker.create_time_s,
            ip=marker.ip,
            detail=detail,
        )

    def _forget(self, gone: list[str]) -> None:
        for instance_id in gone:
            node_files.delete_exit(self._markers.pop(instance_id))
            self._exits.pop(instance_id, None)
        if gone:
            node_files.prune(self._log_dir, self._markers)

    def _launch(
        self,
        lock_file: LockFile,
        spec: ClusterSpec,
        name: str,
        count: int,
        wanted: Callable[[], bool],
    ) -> None:
        if name not in spec.node_types:
            raise InvalidInputError("the cluster's config has no such node type")
        check_launchable(spec.node_types[name])
        while count and wanted():
            marker = self._spawner.start(spec.node_types[name], lock_file.fd)
            self._markers[marker.instance_id] = marker
            count -= 1
            log.info("node_process_started", instance_id=marker.instance_id, node_type=name)

    def _remove(self, lock_file: LockFile, instance_ids: list[str]) -> None:
        # Recorded first: whichever provider looks next finishes what this one could not.
        lock_file.record_change(instance_ids)
        self._end(self._running[i] for i in instance_ids if i in self._running)

    def _end(self, instances: Iterable[Found]) -> None:
        self._enders = {i: thread for i, thread in self._enders.items() if thread.is_alive()}
        for found in instances:
            instance_id = found.marker.instance_id
            if instance_id not in self._enders:
                process_tree.terminate(found.anchors)
                self._enders[instance_id] = threading.Thread(
                    target=_kill_what_stays, args=[found], name=instance_id, daemon=True
                )
                self._enders[instance_id].start()


def _kill_what_stays(found: Found) -> None:
    # Listed before the wait: without a keeper, the raylet's end cuts the links to its children.
    members = process_tree.with_descendants([*found.anchors, *found.others])
    process_tree.wait_for_end(found.anchors, KILL_AFTER_S)
    process_tree.kill_all(lambda: process_tree.with_descendants(members))
