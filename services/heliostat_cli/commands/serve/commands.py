"""`heliostat run` and `heliostat serve`."""

import typer

from heliostat.model.write_status import Mode
from heliostat.rpc.address import DEFAULT_ADDRESS, TELEMETRY_ADDRESS
from heliostat_cli.commands.serve.options import (
    DashboardAddress,
    GcsAddress,
    HeartbeatTimeout,
    HistoryDays,
    HistoryEvents,
    Lease,
    Listen,
    ModeName,
    ModeOption,
    MonitorIp,
    NodesGcsAddress,
    PeerAddress,
    ProcessOptions,
    RayCluster,
    Record,
    RecordMib,
    ReportingOptions,
    ServeClusters,
    StateDir,
    WriteUsageTags,
)
from heliostat_cli.options import ConfigFile, PolicyFile, gathered
from heliostat_server.settings import Settings, object_name

STATE_ADDRESS = "127.0.0.1:7461"
INSTANCES_ADDRESS = "127.0.0.1:7462"

serve = typer.Typer(
    help="""Run one service. They can start in any order.

    \b
    Example:
      heliostat serve state --gcs-address 127.0.0.1:6379
    """,
    no_args_is_help=True,
)


@gathered
def run(
    process: ReportingOptions,
    gcs_address: GcsAddress = None,
    config: ConfigFile = None,
    raycluster: RayCluster = None,
    policy: PolicyFile = None,
    mode: ModeOption = ModeName.ACTIVE,
    listen: Listen = DEFAULT_ADDRESS,
    state_dir: StateDir = None,
    monitor_ip: MonitorIp = None,
    heartbeat_timeout: HeartbeatTimeout = Settings.heartbeat_timeout_s,
    history_events: HistoryEvents = Settings.history_events,
    history_days: HistoryDays = Settings.history_days,
    record: Record = None,
    record_mib: RecordMib = Settings.record_mib,
    dashboard_address: DashboardAddress = None,
    write_usage_tags: WriteUsageTags = False,
    cluster_service: ServeClusters = None,
) -> None:
    """Scale a cluster, with all four services in one process. Takes the flags of Ray's monitor.py.

    \b
    Examples:
      heliostat run --gcs-address 127.0.0.1:6379 --config cluster.yaml
      heliostat run --gcs-address 127.0.0.1:6379 --raycluster default/my-cluster
    """
    settings = Settings(
        listen=listen,
        gcs_address=gcs_address,
        config=config,
        raycluster=object_name(raycluster, "--raycluster"),
        policy=policy,
        mode=Mode[mode.name],
        state_dir=state_dir,
        monitor_ip=monitor_ip,
        heartbeat_timeout_s=heartbeat_timeout,
        history_events=history_events,
        history_days=history_days,
        record=record,
        record_mib=record_mib,
        dashboard_address=dashboard_address,
        write_usage_tags=write_usage_tags,
        hub=process.reports_to(),
        hub_namespace=process.hub_namespace,
        cluster_service=cluster_service,
    )
    _start(process, settings)


@serve.command("state")
@gathered
def serve_state(
    process: ProcessOptions,
    gcs_address: GcsAddress = None,
    mode: ModeOption = ModeName.ACTIVE,
    listen: Listen = STATE_ADDRESS,
    heartbeat_timeout: HeartbeatTimeout = Settings.heartbeat_timeout_s,
) -> None:
    """The link to Ray's GCS: nodes, demand and drains. In shadow mode it refuses every write.

    \b
    Example:
      heliostat serve state --gcs-address 127.0.0.1:6379
    """
    settings = Settings(
        listen,
        ("state",),
        gcs_address=gcs_address,
        mode=Mode[mode.name],
        heartbeat_timeout_s=heartbeat_timeout,
    )
    _start(process, settings)


@serve.command("autoscaler")
@gathered
def serve_autoscaler(
    process: ProcessOptions,
    listen: Listen = DEFAULT_ADDRESS,
    state_address: PeerAddress = STATE_ADDRESS,
    instances_address: PeerAddress = INSTANCES_ADDRESS,
    telemetry_address: PeerAddress = TELEMETRY_ADDRESS,
    monitor_ip: MonitorIp = None,
    lease: Lease = None,
    record: Record = None,
    record_mib: RecordMib = Settings.record_mib,
) -> None:
    """The loop that turns demand into plans.

    \b
    Example:
      heliostat serve autoscaler --state-address 127.0.0.1:7461
    """
    peers = {"state": state_address, "instances": instances_address, "telemetry": telemetry_address}
    named = object_name(lease, "--lease")
    settings = Settings(
        listen,
        ("autoscaler",),
        peers,
        monitor_ip=monitor_ip,
        lease=named,
        record=record,
        record_mib=record_mib,
    )
    _start(process, settings)


@serve.command("instances")
@gathered
def serve_instances(
    process: ProcessOptions,
    config: ConfigFile = None,
    raycluster: RayCluster = None,
    policy: PolicyFile = None,
    mode: ModeOption = ModeName.ACTIVE,
    gcs_address: NodesGcsAddress = None,
    listen: Listen = INSTANCES_ADDRESS,
    state_dir: StateDir = None,
    state_address: PeerAddress = STATE_ADDRESS,
    telemetry_address: PeerAddress = TELEMETRY_ADDRESS,
    cluster_service: ServeClusters = None,
) -> None:
    """The config, the instances and the provider, and the cluster service.

    \b
    Example:
      heliostat serve instances --config cluster.yaml --gcs-address 127.0.0.1:6379
    """
    settings = Settings(
        listen,
        ("instances",),
        {"state": state_address, "telemetry": telemetry_address},
        gcs_address=gcs_address,
        config=config,
        raycluster=object_name(raycluster, "--raycluster"),
        policy=policy,
        mode=Mode[mode.name],
        state_dir=state_dir,
        cluster_service=cluster_service,
    )
    _start(process, settings)


@serve.command("telemetry")
@gathered
def serve_telemetry(
    process: ReportingOptions,
    listen: Listen = TELEMETRY_ADDRESS,
    state_dir: StateDir = None,
    history_events: HistoryEvents = Settings.history_events,
    history_days: HistoryDays = Settings.history_days,
    state_address: PeerAddress = STATE_ADDRESS,
    dashboard_address: DashboardAddress = None,
    write_usage_tags: WriteUsageTags = False,
) -> None:
    """The history of decisions.

    \b
    Example:
      heliostat serve telemetry --history-days 90
    """
    settings = Settings(
        listen,
        ("telemetry",),
        {"state": state_address},
        state_dir=state_dir,
        history_events=history_events,
        history_days=history_days,
        dashboard_address=dashboard_address,
        write_usage_tags=write_usage_tags,
        hub=process.reports_to(),
        hub_namespace=process.hub_namespace,
    )
    _start(process, settings)


def _start(process: ProcessOptions, settings: Settings) -> None:
    from heliostat_cli.commands.serve.process import run_until_signalled

    run_until_signalled(process, settings)
