"""Chooses the provider that a spec names."""

from pathlib import Path

from heliostat.client.snapshots import SnapshotFeed
from heliostat.errors import InvalidInputError
from heliostat.model.spec import ClusterSpec
from heliostat_instances.providers.protocol import Provider
from heliostat_instances.providers.read_only import ReadOnlyProvider


def make_provider(
    spec: ClusterSpec, gcs_address: str | None, state_dir: Path, snapshots: SnapshotFeed
) -> Provider:
    if spec.read_only:
        return ReadOnlyProvider(snapshots)
    if spec.provider_type != "process":
        raise InvalidInputError(
            f"provider.type is {spec.provider_type!r}, and Heliostat can only scale 'process'; "
            "leave out the config to observe this cluster"
        )
    if gcs_address is None:
        raise InvalidInputError("the process provider needs --gcs-address, for its nodes to join")
    # Imported here because it needs the `ray` extra.
    from heliostat_instances.providers.process.provider import ProcessProvider

    return ProcessProvider(spec.name, gcs_address, state_dir / "nodes")
