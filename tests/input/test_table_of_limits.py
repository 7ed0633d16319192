"""docs/limits.md gives the values of the constants."""

import pkgutil
import re

from tests.support.programs import ROOT

CONFIG, RPC, SIM = "heliostat.config.", "heliostat.rpc.", "heliostat_sim."
BEATS, WHAT_IF = "heliostat_state.heartbeats.", "heliostat_autoscaler.what_if:"
PARSING, REPORTING = "heliostat.config.parsing.", "heliostat_autoscaler.reporting."
HUB = "heliostat_telemetry.hub."
UNITS = {"KiB": 2**10, "MiB": 2**20, "days": 86_400}
CONSTANTS = {
    "Size of a config, policy or workload file": PARSING + "document:MAX_CONFIG_BYTES",
    "Size of a state file": CONFIG + "snapshot_file:MAX_STATE_BYTES",
    "Size of a token or TLS file": RPC + "auth:MAX_SECRET_BYTES",
    "Characters in a token": RPC + "auth:MAX_TOKEN_CHARS",
    "YAML: keys and values, with aliases written out": PARSING + "yaml_limits:MAX_VALUES",
    "YAML: text, with aliases written out": PARSING + "yaml_limits:MAX_CHARS",
    "YAML: levels of nesting": PARSING + "yaml_limits:MAX_DEPTH",
    "YAML: documents": PARSING + "yaml_limits:MAX_DOCUMENTS",
    "`check`: size of a manifest": CONFIG + "kuberay.object_stream:MAX_LIST_BYTES",
    "`check`: documents and items of lists": CONFIG + "kuberay.object_stream:MAX_OBJECTS",
    "`check`: keys and values of them all": CONFIG + "kuberay.object_stream:MAX_LIST_VALUES",
    "Values in a state file or a `config.json`": PARSING + "json_reader:MAX_JSON_VALUES",
    "Characters in a number": PARSING + "yaml_reader:MAX_NUMBER_CHARS",
    "Characters in a name": CONFIG + "fields:MAX_NAME_CHARS",
    "Node types, worker groups or prices": CONFIG + "fields:MAX_NODE_TYPES",
    "Resources of a node type": CONFIG + "fields:MAX_RESOURCES",
    "Labels of a node type": CONFIG + "fields:MAX_LABELS",
    "Entries of `spare`": CONFIG + "policy:MAX_SPARE_ENTRIES",
    "Accelerators in `rates`": CONFIG + "fields:MAX_RESOURCES",
    "Entries of a workload": SIM + "workloads.file:MAX_ENTRIES",
    "Size of a job list": SIM + "workloads.job_list:MAX_JOB_LIST_BYTES",
    "Columns of a job list": CONFIG + "fields:MAX_RESOURCES",
    "Tasks, actors and bundles of a workload": SIM + "workloads.workload:MAX_JOBS",
    "Length of a workload": PARSING + "durations:MAX_DURATION_S",
    "One write of a recording, unpacked": SIM + "recording.file:MAX_MEMBER_BYTES",
    "Parallel degree or bundles of an LLM replica": "heliostat_llm.schema:MAX_DEVICES",
    "Size of a request": RPC + "request_size:MAX_REQUEST_BYTES",
    "Fields in a request, at all depths": RPC + "request_size:MAX_REQUEST_FIELDS",
    "Size of a reply, the GCS's too": RPC + "channel:MAX_MESSAGE_BYTES",
    "An amount, in files too": "heliostat.model.resources:MAX_AMOUNT",
    "Copies of a bundle": "heliostat.wire.ray_state:MAX_COUNT",
    "Entries on a page": RPC + "paging:MAX_PAGE_SIZE",
    "Size of a health check": RPC + "interceptor:MAX_HEALTH_REQUEST_BYTES",
    "Connections to a server": RPC + "listener:MAX_CONNECTIONS",
    "Connections to the health-only port": RPC + "listener:MAX_HEALTH_CONNECTIONS",
    "Connections to the metrics port": "heliostat.observability.metrics_server:MAX_CONNECTIONS",
    "Time until a new connection speaks gRPC": RPC + "listener:HANDSHAKE_TIMEOUT_S",
    "Time for which a connection has no call": RPC + "listener:IDLE_TIMEOUT_S",
    "Calls at once on one connection": RPC + "listener:MAX_CALLS_PER_CONNECTION",
    "Health checks whose request is still unread": RPC + "concurrency:MAX_HEALTH_REQUESTS",
    "Characters in the name of who asks for a pause": RPC + "caller:MAX_NAME_CHARS",
    "Watches by clients": RPC + "concurrency:MAX_WATCHERS",
    "Watches by Heliostat's services": RPC + "concurrency:MAX_SERVICE_WATCHERS",
    "Watches of health": RPC + "concurrency:MAX_HEALTH_WATCHERS",
    "Large updates that watchers have yet to read": RPC + "concurrency:MAX_UNREAD_BYTES",
    "Size of a small update": RPC + "concurrency:SMALL_UPDATE_BYTES",
    "`WhatIf` calls, of which one runs": RPC + "concurrency:MAX_WHAT_IFS",
    "Calls that create or update a cluster": RPC + "concurrency:MAX_CLUSTER_CHANGES",
    "Queries of costs, events, models and clusters": RPC + "concurrency:MAX_QUERIES",
    "Size of a heartbeat": BEATS + "report:MAX_HEARTBEAT_BYTES",
    "The latest heartbeats of all nodes": BEATS + "node_table:MAX_ROSTER_BYTES",
    "Entries in a heartbeat's list or map": BEATS + "report:MAX_ENTRIES",
    "Characters in a node's id, type or address": BEATS + "report:MAX_NAME_CHARS",
    "Live nodes": BEATS + "node_table:MAX_LIVE_NODES",
    "Dead nodes": BEATS + "node_table:MAX_DEAD_NODES",
    "Bundles in a placement group": BEATS + "report:MAX_GROUP_BUNDLES",
    "All pending groups, listed bundle by bundle": BEATS + "node_table:MAX_GROUP_BYTES",
    "`WhatIf`: config and policy": WHAT_IF + "MAX_TEXT_CHARS",
    "`WhatIf`: nodes": WHAT_IF + "MAX_NODES",
    "`WhatIf`: shapes and placement groups": WHAT_IF + "MAX_SHAPES",
    "`WhatIf`: bundles in placement groups": WHAT_IF + "MAX_BUNDLES",
    "Shapes in `request_resources`": "heliostat_state.validation:MAX_FLOOR_SHAPES",
    "Characters in a drain's reason": "heliostat_state.validation:MAX_REASON_CHARS",
    "Hosts that one plan launches": "heliostat.model.spec:MAX_HOSTS_PER_PLAN",
    "Length of a timed pause": "heliostat_instances.servicer:MAX_PAUSE_S",
    "Size of a request for a cluster": "heliostat_instances.clusters.servicer:MAX_REQUEST_BYTES",
    "Events in one call": "heliostat.feeds.events:MAX_BATCH",
    "Size of an event": "heliostat_telemetry.event_store:MAX_EVENT_BYTES",
    "Cost periods in one call": "heliostat.wire.cost:MAX_PERIODS",
    "Entries in a cost period, and charges to owners": "heliostat.wire.cost:MAX_ENTRIES",
    "Jobs, teams or apps named in a cost report": "heliostat.cost.groups:MAX_GROUPS",
    "Characters in a `team_key`": "heliostat.model.holders:MAX_TEAM_KEY_CHARS",
    "`ListHolders`: node ids": "heliostat.model.holders:MAX_HOLDER_NODES",
    "`ListHolders`: holders in a reply": "heliostat_state.gcs.holders.answers:MAX_HOLDERS",
    "Models in the registry": "heliostat_telemetry.llm_registry.store:MAX_RECORDS",
    "Size of a model's record": "heliostat_llm.messages:MAX_MODEL_BYTES",
    "Characters in a model's name": "heliostat_llm.messages:MAX_TEXT_CHARS",
    "Connections to a hub": "heliostat_server.hub_server:MAX_HUB_CONNECTIONS",
    "Size of a report": HUB + "report_checks:MAX_REPORT_BYTES",
    "Reports a minute from one cluster": HUB + "intake:MAX_CLUSTER_REPORTS",
    "Reports a minute from one namespace": HUB + "intake:MAX_NAMESPACE_REPORTS",
    "Clusters that report from one namespace": HUB + "disk_shares:MAX_NAMESPACE_REPORTING",
    "New clusters a day in one namespace": HUB + "disk_shares:MAX_NAMESPACE_NEW_A_DAY",
    "Events of one cluster": HUB + "event_retention:MAX_CLUSTER_EVENTS",
    "Charges to owners in one cluster's hour or day": "heliostat.cost.steps:MAX_ROWS",
    "Rows of costs of one cluster": HUB + "ledger.store:MAX_CLUSTER_ROWS",
    "Money or node-hours in one cluster's hour": "heliostat.cost.steps:MAX_PER_HOUR",
    "Time by which a cluster's clock may be ahead": HUB + "ledger.store:MAX_AHEAD_S",
    "Clusters that have metrics": HUB + "metrics:MAX_CLUSTERS_WITH_METRICS",
    "Teams that have metrics and no budget": HUB + "metrics:MAX_TEAMS_WITHOUT_BUDGET",
    "Budgets": HUB + "budgets_file:MAX_BUDGETS",
    "Size of the hub's default policy": "heliostat.config.hub_defaults:MAX_DEFAULTS_BYTES",
    "Size of the readers file": HUB + "readers:MAX_READERS_BYTES",
}


def test_table_of_limits_has_the_values_of_the_constants():
    text = (ROOT / "docs" / "limits.md").read_text()
    rows = re.findall(r"^\| (.+?) \| ([0-9,e]+) ?(\w*) \|", text, re.M)
    stated = {
        what: float(number.replace(",", "")) * UNITS.get(unit, 1) for what, number, unit in rows
    }
    assert stated == {what: pkgutil.resolve_name(name) for what, name in CONSTANTS.items()}
