"""What a cluster's folder and lock say of it. Nothing here writes, or calls anybody."""

from typing import NamedTuple

from heliostat.config.parsing.document import read_text
from heliostat.errors import InvalidInputError, NotFoundError, RefusedError
from heliostat.providers import PROCESS_PROVIDER
from heliostat_instances.clusters.backend import ManagedCluster, Ref, Spec, State
from heliostat_instances.providers.process.local_cluster import launcher_file
from heliostat_instances.providers.process.local_cluster.folder import ClusterFolder
from heliostat_instances.providers.process.local_cluster.record import (
    ClusterPhase,
    DamagedRecordError,
    Record,
)


class Condition(NamedTuple):
    state: State
    detail: str
    record: Record | None
    """None if it is damaged."""


def require(folder: ClusterFolder) -> None:
    if not folder.exists():
        raise NotFoundError(f"there is no local cluster named {folder.name!r}")


def condition(folder: ClusterFolder) -> Condition:
    # In this order, the record of a supervisor that is seen to be gone is its last.
    supervised = folder.is_supervised()
    try:
        record, damage = folder.read_record(), ""
    except DamagedRecordError as error:
        record, damage = None, str(error)
    deleting = folder.is_being_deleted()
    # Only now, or a folder that went meanwhile would look damaged.
    require(folder)
    if deleting:
        return Condition(State.STOPPING, "", record)
    if record is None:
        return Condition(State.ERROR, damage, None)
    if record.phase is ClusterPhase.FAILED:
        # The supervisor leaves last, once it has ended the other processes.
        return Condition(State.STOPPING if supervised else State.ERROR, record.detail, record)
    if not supervised:
        detail = (
            "the cluster's supervisor is gone: it was killed, or the machine was restarted. Its "
            f"logs are in {folder.logs}. Delete the cluster to end whatever is left of it"
        )
        return Condition(State.ERROR, detail, record)
    running = record.phase is ClusterPhase.RUNNING
    return Condition(State.RUNNING if running else State.PROVISIONING, "", record)


def running_record(folder: ClusterFolder) -> Record:
    state, detail, record = condition(folder)
    if state is not State.RUNNING or record is None:
        cause = f": {detail}" if detail else ""
        raise RefusedError(
            f"only a running cluster can be updated, and the state of {folder.name!r} is "
            f"{state.name}{cause}"
        )
    return record


def ref_of(folder: ClusterFolder) -> Ref:
    return Ref(PROCESS_PROVIDER, "", "", folder.name)


def describe(folder: ClusterFolder) -> ManagedCluster:
    spec, warnings = _spec(folder)
    state, detail, record = condition(folder)
    created_s = record.create_time_s if record else None
    if state is not State.RUNNING or record is None:
        return ManagedCluster(ref_of(folder), state, spec, detail, created_s, warnings=warnings)
    own = {"HELIOSTAT_ADDRESS": record.heliostat_address, "HELIOSTAT_TOKEN_FILE": str(folder.token)}
    return ManagedCluster(
        ref_of(folder),
        state,
        spec,
        create_time_s=created_s,
        endpoints={"gcs": record.gcs_address, "heliostat": record.heliostat_address},
        environment=folder.ray_environment(record.gcs_address) | own,
        warnings=(*warnings, record.detail) if record.detail else warnings,
    )


def _spec(folder: ClusterFolder) -> tuple[Spec, tuple[str, ...]]:
    try:
        file = launcher_file.parse(read_text(folder.config))
    except InvalidInputError as error:
        return {}, (f"{folder.config} is unusable, so update the cluster with a config: {error}",)
    return file.read_back(), file.config.warnings
