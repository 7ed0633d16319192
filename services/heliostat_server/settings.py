"""What one server process is to run. It is checked when it is made."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from heliostat.errors import InvalidInputError
from heliostat.model.write_status import Mode
from heliostat.rpc.address import Address, address_of

if TYPE_CHECKING:
    from heliostat.rpc.hub_connection import HubConnection

# They are stopped in reverse, so that each can still reach those before it.
ALL_SERVICES = ("telemetry", "state", "instances", "autoscaler")
RAY_METRICS_PORT = "44217"
_MAX_TIME = 10**9


def object_name(text: str | None, flag: str) -> tuple[str, str] | None:
    """The namespace and the name of a Kubernetes object."""
    if text is None:
        return None
    if not (found := re.fullmatch(r"([a-z0-9][-a-z0-9]*)/([a-z0-9][-.a-z0-9]*)", text)):
        raise InvalidInputError(f"{flag} is {text!r}; it must be NAMESPACE/NAME, in lower case")
    return found[1], found[2]


def state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "heliostat"


def clusters_folder(state_dir: Path | None) -> Path:
    """By default a server and the command line share it, and so see the same clusters."""
    return (state_dir or state_home()) / "clusters"


@dataclass(frozen=True)
class Settings:
    listen: str
    services: tuple[str, ...] = ALL_SERVICES
    peers: Mapping[str, str] = field(default_factory=dict)
    """The address of each service that runs elsewhere."""
    gcs_address: str | None = None
    config: Path | None = None
    policy: Path | None = None
    raycluster: tuple[str, str] | None = None
    lease: tuple[str, str] | None = None
    mode: Mode = Mode.ACTIVE
    state_dir: Path | None = None
    monitor_ip: str | None = None
    heartbeat_timeout_s: float = 30.0
    history_events: int = 200_000
    history_days: float = 30.0
    record: Path | None = None
    record_mib: int = 256
    dashboard_address: str | None = None
    write_usage_tags: bool = False
    cluster_service: bool | None = None
    hub: "HubConnection | None" = None
    """It is not checked here, since a mistake in it must not stop scaling."""
    hub_namespace: str = ""

    def __post_init__(self) -> None:
        address_of(self.listen, "--listen")
        if self.gcs_address is not None:
            address_of(self.gcs_address, "--gcs-address")
        for name, address in self.peers.items():
            address_of(address, f"--{name}-address")
        self.metrics_address()
        if self.dashboard_address is not None:
            self.dashboard_url()
        if self.config and self.raycluster:
            raise InvalidInputError("give --config or --raycluster, not both")
        has_config = self.config or self.raycluster
        if self.policy and not has_config:
            raise InvalidInputError("--policy needs --config or --raycluster")
        if "instances" in self.services and self.mode is Mode.SHADOW and not has_config:
            raise InvalidInputError("--mode shadow needs --config or --raycluster, to plan with")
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

    def dashboard_url(self) -> str:
        """The error does not quote the address, which may hold a password."""
        host, path = r"[a-zA-Z0-9][\w.-]*|\[[0-9a-fA-F:.]+\]", r"(?:/[\w.~%:-]*)*"
        pattern = rf"(https?://)?(?:{host})(?::([0-9]{{1,5}}))?{path}"
        found = re.fullmatch(pattern, self.dashboard_address or "", re.ASCII)
        if not found or not (found[1] or found[2]) or int(found[2] or 0) > 65535:
            raise InvalidInputError(
                "--dashboard-address must be an http or https URL with no user, password or "
                "query, such as http://127.0.0.1:8265"
            )
        return found[0] if found[1] else f"http://{found[0]}"

    def state_folder(self) -> Path:
        """The folder in which each cluster has a subfolder."""
        if self.state_dir is not None:
            return self.state_dir
        gcs = str(Address.parse(self.gcs_address).canonical()) if self.gcs_address else "default"
        return state_home() / re.sub(r"[^\w.-]", "_", gcs)

    def serves_clusters(self) -> bool:
        """A RayCluster's process, or one that is to change nothing, must be told to."""
        if self.cluster_service is not None:
            return self.cluster_service
        is_beside_a_cluster = self.raycluster is not None or self.mode is Mode.SHADOW
        return "instances" in self.services and not is_beside_a_cluster
