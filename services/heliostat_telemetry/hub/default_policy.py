"""The hub's `--policy` file, which it serves to every cluster as their defaults."""

from pathlib import Path

from heliostat.config.hub_defaults import check_defaults
from heliostat_telemetry.hub.last_good_file import LastGoodFile

GOOD_COPY = "last-good-default-policy.yaml"


class DefaultPolicy(LastGoodFile[object]):
    """A fault in the file never takes the clusters' defaults away. Only an explicit `{}` does."""

    def __init__(self, path: Path | None, state_dir: Path | None = None) -> None:
        super().__init__(
            "default policy", path, state_dir and state_dir / GOOD_COPY, check_defaults
        )
