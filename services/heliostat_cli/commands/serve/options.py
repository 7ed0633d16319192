"""The options of `run` and `serve`. Those that Ray's `monitor.py` has keep its names."""

import os
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from heliostat_cli.hub_options import HUB_VARIABLE, HubOptions
from heliostat_cli.options import ReadTokenFile, SecurityOptions

if TYPE_CHECKING:
    from heliostat.rpc.hub_connection import HubConnection


class Level(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"
    CRITICAL = "critical"


class ModeName(StrEnum):
    ACTIVE = "active"
    SCALE_UP_ONLY = "scale-up-only"
    SHADOW = "shadow"


ModeOption = Annotated[
    ModeName,
    typer.Option(
        envvar="HELIOSTAT_MODE",
        help="scale-up-only removes no live node. shadow writes nothing, and compares with Ray.",
    ),
]
Listen = Annotated[
    str,
    typer.Option(
        metavar="HOST:PORT",
        envvar="HELIOSTAT_LISTEN",
        help="Where to serve. Any address but loopback needs a token or TLS.",
    ),
]
GcsAddress = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT", help="Ray's GCS. Without one, heartbeats describe the nodes."
    ),
]
NodesGcsAddress = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="The GCS that the provider's nodes join.")
]
RayCluster = Annotated[
    str | None,
    typer.Option(metavar="NAMESPACE/NAME", help="Scale this RayCluster, which is also the config."),
]
Lease = Annotated[
    str | None,
    typer.Option(
        metavar="NAMESPACE/NAME",
        help="Act only while holding this Kubernetes Lease; else stand by.",
    ),
]
StateDir = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        envvar="HELIOSTAT_STATE_DIR",
        help="For the journal and the history. By default a folder under ~/.local/state/heliostat.",
    ),
]
HeartbeatTimeout = Annotated[
    float,
    typer.Option(metavar="SECONDS", help="Without a GCS, prune a node that is silent this long."),
]
HistoryEvents = Annotated[
    int, typer.Option(metavar="COUNT", min=1, max=10**12, help="The most events to keep.")
]
HistoryDays = Annotated[float, typer.Option(metavar="DAYS", help="How long to keep an event.")]
Record = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Append the cluster's load here, for `heliostat simulate`."),
]
RecordMib = Annotated[
    int, typer.Option(metavar="MIB", min=1, max=10**6, help="Recording stops at this size.")
]
DashboardAddress = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Ray's dashboard, to keep the LLM registry up to date from."),
]
WriteUsageTags = Annotated[
    bool,
    typer.Option(
        "--write-usage-tags",
        help="Put the LLM usage tags in the GCS. Ray uploads them if its usage stats are on.",
    ),
]
ServeClusters = Annotated[
    bool | None,
    typer.Option(
        "--cluster-service/--no-cluster-service",
        envvar="HELIOSTAT_CLUSTER_SERVICE",
        help="Let callers create and delete clusters. On, except with --raycluster or in shadow "
        "mode.",
    ),
]
MonitorIp = Annotated[
    str | None,
    typer.Option(
        metavar="IP",
        help="Serve Prometheus metrics on port 44217 (or AUTOSCALER_METRIC_PORT), and tell Ray "
        "that they are at this address.",
    ),
]
PeerAddress = Annotated[str, typer.Option(metavar="HOST:PORT", help="Where that service listens.")]
HealthListen = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        envvar="HELIOSTAT_HEALTH_LISTEN",
        help="Also serve health checks here, and nothing else, with no token or TLS.",
    ),
]


@dataclass(frozen=True)
class LoggingOptions:
    logging_level: Annotated[
        Level,
        typer.Option(envvar="RAY_LOGGER_LEVEL", case_sensitive=False, help="The least to log."),
    ] = Level.INFO
    logging_format: Annotated[
        str | None,
        typer.Option(
            metavar="FORMAT",
            help="A format of Python's `logging`. Without one: JSON, or columns on a terminal.",
        ),
    ] = None
    logs_dir: Annotated[
        str, typer.Option(metavar="DIR", help="Log to a file here, not to standard error.")
    ] = ""
    logging_filename: Annotated[
        str, typer.Option(metavar="NAME", help="That file's name. Empty means standard error.")
    ] = "monitor.log"
    logging_rotate_bytes: Annotated[
        int, typer.Option(metavar="BYTES", min=0, help="Rotate files at this size. 0 means never.")
    ] = 512 * 2**20
    logging_rotate_backup_count: Annotated[
        int, typer.Option(metavar="COUNT", min=0, help="How many rotated files to keep.")
    ] = 5
    stdout_filepath: Annotated[
        str, typer.Option(metavar="FILE", help="Send standard output to this file.")
    ] = ""
    stderr_filepath: Annotated[
        str, typer.Option(metavar="FILE", help="Send standard error to this file.")
    ] = ""


@dataclass(frozen=True)
class _AccessOptions(SecurityOptions):
    read_token_file: ReadTokenFile = None
    health_listen: HealthListen = None


@dataclass(frozen=True)
class ProcessOptions(LoggingOptions, _AccessOptions):
    """What every process of a cluster's own takes."""


@dataclass(frozen=True)
class ReportingOptions(HubOptions, ProcessOptions):
    """What a process with the telemetry service takes."""

    hub: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT",
            envvar=HUB_VARIABLE,
            help="Also report status, events and costs to this hub. Scaling never waits for it.",
        ),
    ] = ""
    hub_namespace: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            envvar="HELIOSTAT_HUB_NAMESPACE",
            help="The namespace under which the hub lists a cluster that is not a RayCluster.",
        ),
    ] = ""
    # Typer would end the process for a value of the variable that it does not know.
    hub_plaintext: Annotated[
        bool,
        typer.Option(
            "--hub-plaintext",
            help="The hub runs without TLS. HELIOSTAT_HUB_PLAINTEXT=1 says so too.",
        ),
    ] = False

    def reports_to(self) -> "HubConnection | None":
        if not self.hub:
            return None
        word = os.environ.get("HELIOSTAT_HUB_PLAINTEXT", "").strip().lower()
        plaintext = self.hub_plaintext or word in ("1", "true", "t", "yes", "y", "on")
        return replace(self.hub_connection(self.hub), plaintext=plaintext)
