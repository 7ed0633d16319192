"""What the kept `hub.sqlite` holds, and how the hub's own code writes and reads it."""

from heliostat.api.hub.v1 import hub_pb2, report_pb2
from heliostat.api.telemetry.v1 import cost_pb2
from heliostat.api.telemetry.v1.telemetry_pb2 import ListEventsRequest
from heliostat.storage import open_database
from heliostat.wire.times import seconds
from heliostat_telemetry.event_store import Retention
from heliostat_telemetry.hub import schema
from heliostat_telemetry.hub.cluster_queries import ClusterQueries
from heliostat_telemetry.hub.event_queries import list_events
from heliostat_telemetry.hub.ledger.store import HubLedger
from heliostat_telemetry.hub.report_store import Arrival, ReportStore
from heliostat_telemetry.hub.selection import Selection
from heliostat_telemetry.timeline_store import TimelineQuery
from tests.hub.rig import finish, info, models, report, savings, status, step
from tests.stored.contents import DAY_S, HISTORY, NOW

HUB = {
    "nightly": {
        "info": info("nightly", "größe", owner_kind="RayJob", owner_name="train", team="ml"),
        "condition": hub_pb2.CLUSTER_CONDITION_ENDED,
        "status": status(4, nodes=3),
        "savings": savings(70, 5),
        "models": models(),
        "events": HISTORY[:5],
        # By its start: what a day or an hour cost in work, and in idle nodes.
        "costs": {(NOW - 200 * DAY_S, DAY_S): (24, 8), (NOW - 7200, 3600): (1.5, 0.25)},
        "progress": ("e-5", NOW - 3600),
        "busy nodes over time": [],
    },
    "serving": {
        "info": info("serving", ""),
        "condition": hub_pb2.CLUSTER_CONDITION_UNHEALTHY,
        "status": status(problem="the GCS is down"),
        "savings": savings(),
        "models": models("llama", "embed"),
        "events": HISTORY[3:],
        "costs": {(NOW - 3600, 3600): (2, 0)},
        "progress": ("e-8", NOW),
        "busy nodes over time": [],
    },
}
HUB_2 = HUB | {"nightly": HUB["nightly"] | {"busy nodes over time": [3]}}


def write_hub(path, clusters):
    with open_database(path, schema.MIGRATIONS) as database:
        store = ReportStore(database, HubLedger(database), Retention())
        for each in clusters.values():
            sent = report(
                each["info"],
                send_time={"seconds": int(NOW)},
                goodbye=each["condition"] == hub_pb2.CLUSTER_CONDITION_ENDED,
                cost_steps=[
                    step(start_s, *amounts, length_s=length_s)
                    for (start_s, length_s), amounts in each["costs"].items()
                ],
                **{part: each[part] for part in ("status", "savings", "models", "events")},
            )
            store.store(sent, Arrival(NOW, 30))


def read_hub(path):
    with open_database(path, schema.MIGRATIONS) as database:
        return {name: _read_cluster(database, name) for name in HUB}


def _read_cluster(database, name):
    ledger, selection = HubLedger(database), Selection(cluster=name)
    found = finish(ClusterQueries(database, ledger).one(selection))
    events = finish(list_events(database, ListEventsRequest(), 1000, selection)).events
    for each in events:
        each.ClearField("cluster")

    def cost_of(start_s, length_s):
        request = cost_pb2.GetCostRequest(
            start_time={"seconds": int(start_s)},
            end_time={"seconds": int(start_s + length_s)},
            group_by=cost_pb2.GROUP_BY_JOB,
        )
        answer = ledger.answer(request, selection)
        return answer.groups[0].cost, answer.cost - answer.groups[0].cost

    everything = TimelineQuery(None, int(NOW), 200)
    timeline = finish(ClusterQueries(database, ledger).timeline(selection, everything))
    store = ReportStore(database, ledger, Retention())
    progress = store.progress(store.key_of(found.cluster.info), "ledger-1")
    return {
        "info": found.cluster.info,
        "condition": found.cluster.condition,
        "status": found.status,
        "savings": found.savings,
        "models": report_pb2.ModelList(records=found.models),
        "events": list(reversed(events)),
        "costs": {stretch: cost_of(*stretch) for stretch in HUB[name]["costs"]},
        "progress": (progress.last_event_id, seconds(progress.cost_end_time)),
        "busy nodes over time": [each.busy_nodes for each in timeline.points],
    }
