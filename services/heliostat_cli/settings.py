"""What one server process is to run. It is checked when it is made."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from heliostat.errors import InvalidInputError
from heliostat.rpc.address import Address
from heliostat_cli.options import address_of

# They are stopped in reverse, so that each can still reach those before it.
ALL_SERVICES = ("telemetry", "state", "instances", "autoscaler")
RAY_METRICS_PORT = "44217"
_MAX_TIME = 10**9


@dataclass(frozen=True)
class Settings:
    listen: str
    services: tuple[str, ...] = ALL_SERVICES
    peers: Mapping[str, str] = field(default_factory=dict)
    """The address of each service that runs elsewhere."""
    gcs_address: str | None = None
    config: Path | None = None
    policy: Path | None = None
    state_dir: Path | None = None
    monitor_ip: str | None = None
    heartbeat_timeout_s: float = 30.0
    history_events: int = 200_000
    history_days: float = 30.0

    def __post_init__(self) -> None:
        address_of(self.listen, "--listen")
        if self.gcs_address is not None:
            address_of(self.gcs_address, "--gcs-address")
        for name, address in self.peers.items():
            address_of(address, f"--{name}-address")
        self.metrics_address()
        if self.policy and not self.config:
            raise InvalidInputError("--policy needs --config")
        times = {
            "--heartbeat-timeout": self.heartbeat_timeout_s,
            "--history-days": self.history_days,
        }
        for flag, value in times.items():
            if not 0 < value <= _MAX_TIME:
                raise InvalidInputError(f"{flag} is {value}; it must be above 0 and at most 1e9")

    def metrics_address(self) -> Address | None:
        if not self.monitor_ip:
            return None
        host = self.monitor_ip.strip("[]")
        port = os.environ.get("AUTOSCALER_METRIC_PORT", RAY_METRICS_PORT)
        text = f"[{host}]:{port}" if host.count(":") > 1 else f"{host}:{port}"
        return address_of(text, "--monitor-ip with AUTOSCALER_METRIC_PORT")

    def state_folder(self) -> Path:
        """By default each GCS has its own, whose lock then stops a second Heliostat for it."""
        if self.state_dir is not None:
            return self.state_dir
        home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        gcs = str(Address.parse(self.gcs_address).canonical()) if self.gcs_address else "default"
        return home / "heliostat" / re.sub(r"[^\w.-]", "_", gcs)
