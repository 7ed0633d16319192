"""What is stored about a cluster beside its config. Once it runs, only the supervisor writes it."""

from enum import StrEnum

import msgspec

from heliostat.errors import HeliostatError, RefusedError

FORMAT = 1


class DamagedRecordError(HeliostatError):
    """The cluster can only be deleted."""


class ClusterPhase(StrEnum):
    STARTING_HEAD = "starting_head"
    STARTING_HELIOSTAT = "starting_heliostat"
    RUNNING = "running"
    FAILED = "failed"


class Head(msgspec.Struct, frozen=True):
    """As it was started, whatever becomes of the config."""

    node_type: str
    resources: dict[str, float]
    labels: dict[str, str]


class Record(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    create_time_s: float
    name_in_file: str
    """The `cluster_name` of the file that it was created from."""
    head: Head
    phase: ClusterPhase = ClusterPhase.STARTING_HEAD
    detail: str = ""
    """Why it failed or, while it runs, why Heliostat is being started again."""
    gcs_address: str = ""
    heliostat_address: str = ""


class _AnyFormat(msgspec.Struct):
    format: int


def decode(raw: bytes, source: str) -> Record:
    try:
        found = msgspec.json.decode(raw, type=_AnyFormat).format
        if found > FORMAT:
            raise RefusedError(
                f"{source} has format {found}, and this Heliostat knows up to {FORMAT}; use the "
                "newer Heliostat that created the cluster"
            )
        return msgspec.json.decode(raw, type=Record)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedRecordError(f"{source} is damaged ({error}); delete the cluster") from error


def encode(record: Record) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record)) + b"\n"
