"""What a hub is to do. It is checked when it is made."""

from dataclasses import dataclass
from pathlib import Path

from heliostat.errors import InvalidInputError
from heliostat.rpc.address import address_of
from heliostat_server.settings import state_home

_MAX_DAYS = 10**9
_INTERVALS_S = (0.1, 3600)


@dataclass(frozen=True)
class HubSettings:
    listen: str = "127.0.0.1:7464"
    state_dir: Path | None = None
    health_listen: str | None = None
    metrics_listen: str | None = None
    policy: Path | None = None
    budgets: Path | None = None
    history_events: int = 5_000_000
    history_days: float = 30.0
    report_interval_s: float = 30.0

    def __post_init__(self) -> None:
        address_of(self.listen, "--listen")
        others = {"--health-listen": self.health_listen, "--metrics-listen": self.metrics_listen}
        for flag, address in others.items():
            if address:
                address_of(address, flag)
        if not 0 < self.history_days <= _MAX_DAYS:
            raise InvalidInputError(
                f"--history-days is {self.history_days}; it must be above 0 and at most 1e9"
            )
        least_s, most_s = _INTERVALS_S
        if not least_s <= self.report_interval_s <= most_s:
            raise InvalidInputError(
                f"--report-interval is {self.report_interval_s}; it must be from {least_s} to "
                f"{most_s:,} seconds"
            )

    def state_folder(self) -> Path:
        return self.state_dir or state_home() / "hub"
