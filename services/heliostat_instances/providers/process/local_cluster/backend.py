"""The cluster service's backend for this machine.

A handle is the cluster's mark, so that an operation never acts on a later cluster of the same name.
"""

import asyncio
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from heliostat.config.parsing.document import read_text, shown
from heliostat.errors import HeliostatError, InvalidInputError, NotFoundError, StaleError
from heliostat.providers import PROCESS_PROVIDER
from heliostat.rpc.auth import read_token
from heliostat.rpc.paging import page_size
from heliostat_instances.clusters.backend import (
    ClusterChange,
    ManagedCluster,
    OperationKind,
    OperationProgress,
    Ref,
    Spec,
    State,
)
from heliostat_instances.providers.process.local_cluster import changes, launcher_file, probe, view
from heliostat_instances.providers.process.local_cluster.folder import ClusterFolder
from heliostat_instances.providers.process.local_cluster.record import ClusterPhase, Record

ResultT = TypeVar("ResultT")

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_STEPS = {
    ClusterPhase.STARTING_HEAD: "starting the Ray head",
    ClusterPhase.STARTING_HELIOSTAT: "starting Heliostat",
}


class ProcessBackend:
    """Keeps each cluster in a folder of its name under `folder`, which is made on first use."""

    def __init__(self, folder: Path) -> None:
        self._root = folder.absolute()

    def name_for(self, spec: Spec, unique: str) -> str:
        return launcher_file.given_in(spec).spec.name

    async def get(self, ref: Ref) -> ManagedCluster:
        return await _in_thread(view.describe, self._folder(ref))

    async def list(self, scope: Ref, size: int, token: str) -> tuple[list[ManagedCluster], str]:
        _check_scope(scope)
        if token and not _NAME.fullmatch(token):
            raise InvalidInputError("page_token is not one that a list of local clusters gave")
        return await _in_thread(_page, self._root, page_size(size), token)

    async def plan_create(self, ref: Ref, spec: Spec, *, offline: bool) -> ClusterChange:
        folder = self._folder(ref)
        order = await _in_thread(_plan_create, ref, spec)
        if not offline:
            await _in_thread(folder.check_free)
        return order

    async def plan_update(self, ref: Ref, changes: Spec) -> ClusterChange:
        return await _in_thread(_plan_update, self._folder(ref), ref, changes)

    async def start(self, order: ClusterChange) -> str:
        return await _in_thread(_start, self._folder(order.ref), order)

    async def has_arrived(self, order: ClusterChange) -> bool:
        return await _in_thread(_has_arrived, self._folder(order.ref), order)

    async def poll(self, order: ClusterChange, handle: str) -> OperationProgress:
        folder = self._folder(order.ref)
        if order.kind is OperationKind.DELETE:
            return await _in_thread(_finish_deletion, folder, handle)
        found = await _in_thread(_record_once_running, folder, order, handle)
        if isinstance(found, OperationProgress):
            return found
        if order.kind is OperationKind.CREATE:
            return OperationProgress("the cluster is running", done=True)
        file = await _in_thread(launcher_file.parse, order.request["config"])
        token = await _in_thread(read_token, folder.token)
        awaited = await probe.awaited_for_spec(found.heliostat_address, token, file.spec)
        return OperationProgress(awaited or "the new config is in force", done=awaited is None)

    async def close(self) -> None:
        """Nothing stays open between calls."""

    def _folder(self, ref: Ref) -> ClusterFolder:
        _check_scope(ref)
        if not _NAME.fullmatch(ref.name):
            raise InvalidInputError(
                f"{shown(ref.name)} cannot name a local cluster; use up to 63 letters, digits, "
                "'-', '_' and '.' that begin with a letter or a digit"
            )
        return ClusterFolder(self._root / ref.name)


async def _in_thread(work: Callable[..., ResultT], *arguments: object) -> ResultT:
    try:
        return await asyncio.to_thread(work, *arguments)
    except OSError as error:
        raise HeliostatError(f"cannot use the files of local clusters: {error}") from error


def _check_scope(ref: Ref) -> None:
    if ref.provider != PROCESS_PROVIDER:
        raise InvalidInputError(
            f"a local cluster's provider is {PROCESS_PROVIDER!r}, not {ref.provider!r}"
        )
    if ref.project or ref.location:
        raise InvalidInputError(
            "a local cluster has no project or location; leave them out, or choose the provider "
            "'vertex'"
        )


def _page(root: Path, size: int, after: str) -> tuple[list[ManagedCluster], str]:
    names = sorted(path.name for path in root.iterdir()) if root.exists() else []
    clusters: list[ManagedCluster] = []
    for name in names:
        folder = ClusterFolder(root / name)
        if name <= after or not _NAME.fullmatch(name):
            continue
        try:
            view.require(folder)
            cluster = view.describe(folder)
        except NotFoundError:
            continue
        except (HeliostatError, OSError) as error:
            cluster = ManagedCluster(view.ref_of(folder), State.ERROR, {}, str(error))
        if len(clusters) == size:
            return clusters, clusters[-1].ref.name
        clusters.append(cluster)
    return clusters, ""


def _plan_create(ref: Ref, spec: Spec) -> ClusterChange:
    given = launcher_file.given_in(spec)
    file = launcher_file.overridden(given, ref.name, spec)
    launcher_file.check_launchable(file)
    request = {"config": file.text, "name_in_file": given.spec.name}
    return ClusterChange(OperationKind.CREATE, ref, request, file.config.warnings)


def _plan_update(folder: ClusterFolder, ref: Ref, wanted: Spec) -> ClusterChange:
    record = view.running_record(folder)
    given = launcher_file.parse(
        wanted["config"] if "config" in wanted else read_text(folder.config)
    )
    launcher_file.check_same_cluster(given, ref.name, record)
    file = launcher_file.overridden(given, ref.name, wanted)
    launcher_file.check_launchable(file)
    same = _has_config(folder, file.text)
    return ClusterChange(
        OperationKind.UPDATE, ref, {"config": file.text}, file.config.warnings, same
    )


def _start(folder: ClusterFolder, order: ClusterChange) -> str:
    if order.kind is OperationKind.CREATE:
        return changes.create(folder, order.request["config"], order.request["name_in_file"])
    if order.kind is OperationKind.UPDATE:
        return changes.update(folder, order.request["config"])
    view.require(folder)
    mark = folder.mark()
    changes.delete(folder)
    return mark


def _has_arrived(folder: ClusterFolder, order: ClusterChange) -> bool:
    if order.kind is OperationKind.DELETE:
        return folder.is_being_deleted() or not folder.exists()
    return folder.exists() and _has_config(folder, order.request["config"])


def _has_config(folder: ClusterFolder, text: str) -> bool:
    try:
        return read_text(folder.config) == text
    except InvalidInputError:
        return False


def _is_meant(folder: ClusterFolder, handle: str) -> bool:
    return folder.exists() and handle in ("", folder.mark())


def _finish_deletion(folder: ClusterFolder, handle: str) -> OperationProgress:
    if _is_meant(folder, handle) and (left := changes.delete(folder)):
        return OperationProgress(f"waiting for these processes to end: {', '.join(map(str, left))}")
    folder.remove_remains()
    return OperationProgress("the cluster is gone", done=True)


def _record_once_running(
    folder: ClusterFolder, order: ClusterChange, handle: str
) -> Record | OperationProgress:
    deleted = OperationProgress(
        done=True, error=NotFoundError(f"the cluster {folder.name!r} was deleted")
    )
    try:
        state, detail, record = view.condition(folder)
    except NotFoundError:
        return deleted
    if folder.is_being_deleted() or not _is_meant(folder, handle):
        return deleted
    if state is State.ERROR or record is None:
        return OperationProgress(done=True, error=HeliostatError(detail))
    if state is not State.RUNNING:
        return OperationProgress(
            _STEPS.get(record.phase, "ending the processes of the failed cluster")
        )
    if order.kind is OperationKind.UPDATE and not _has_config(folder, order.request["config"]):
        return OperationProgress(
            done=True, error=StaleError(f"{folder.config} has been changed again")
        )
    return record
