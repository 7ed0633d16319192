"""Each stored format, with how the product's own code writes and reads a file of it.

`files` keeps one file for each version of each format. Never edit, replace or remove one of them.
To change a format:

1. Add a migration, or raise the format's version and go on reading the older ones.
2. Say what the new version's file holds in `contents.py`, and list it here.
3. Run `python -m tests.stored`, which writes only the files that are missing, and commit them.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from heliostat.api.telemetry.v1.telemetry_pb2 import ListEventsRequest
from heliostat.cost.meter import Period
from heliostat.lifecycle.transaction import FleetUpdate, Transition
from heliostat.storage import open_database
from heliostat_autoscaler import stored_comparison, stored_history
from heliostat_instances import hub_defaults, journal
from heliostat_instances.autoscaler_files import SCALING_HISTORY, SHADOW_COMPARISON, AutoscalerFile
from heliostat_instances.clusters import operations
from heliostat_instances.providers.process.local_cluster import record
from heliostat_instances.providers.process.local_cluster.folder import ClusterFolder
from heliostat_instances.providers.ray_plugin import pending_launches as launches
from heliostat_instances.providers.vertex import pending_resize
from heliostat_sim.recording import file as recording
from heliostat_sim.recording import records
from heliostat_telemetry import cost_store, event_store
from heliostat_telemetry.hub import schema as hub_schema
from heliostat_telemetry.hub import trusted_tokens
from heliostat_telemetry.llm_registry import store
from heliostat_telemetry.timeline_store import Sample, TimelineQuery, TimelineStore
from tests.stored import contents, hub_file

FILES = Path(__file__).with_name("files")


class Format(NamedTuple):
    file_name: str
    version: int
    """The one that is written today."""
    write: Callable[[Path, Any], None]
    read: Callable[[Path], Any]
    contents: dict[int, Any]
    """By version: what reading its kept file must give."""

    def kept(self, version):
        return FILES / f"v{version}-{self.file_name}"


def write_journal(path, content):
    with open_database(path, journal.MIGRATIONS) as database:
        opened, fleet = journal.Journal(database), content["fleet"]
        moves = tuple(Transition(None, each) for each in fleet.instances.values())
        opened.set_ray_cluster_id(content["ray_cluster_id"])
        opened.write(FleetUpdate(fleet, moves), dict(content["plans"]))
        opened.write_pause(content["pause"])
        for run_id in reversed(content["runs"]):
            opened.begin_run(run_id)


def read_journal(path):
    with open_database(path, journal.MIGRATIONS) as database:
        opened = journal.Journal(database)
        return {
            "fleet": opened.load(),
            "plans": list(opened.load_plans().items()),
            "pause": opened.load_pause(),
            "runs": opened.begin_run("this run"),
            "ray_cluster_id": opened.load_ray_cluster_id(),
        }


def write_history(path, content):
    events, points = content
    with open_database(path, event_store.MIGRATIONS) as database:
        event_store.EventStore(database, event_store.Retention()).add(events, contents.NOW)
        TimelineStore(database).add(
            Sample.of(x, x.start_time.seconds, x.start_time.seconds + 5) for x in points
        )


def read_history(path):
    with open_database(path, event_store.MIGRATIONS) as database:
        page = event_store.EventStore(database, event_store.Retention()).page(
            ListEventsRequest(), 1000
        )
        timeline = TimelineStore(database).answer(TimelineQuery(None, int(contents.NOW), 200))
        return list(reversed(page.events)), list(timeline.points)


def write_ledger(path, stretches):
    with open_database(path, cost_store.MIGRATIONS) as database:
        opened = cost_store.CostStore(database)
        opened.add(Period(*stretch, *sums) for stretch, sums in stretches.items())
        opened.compact(contents.NOW)


def read_ledger(path):
    """The costs and the charges of each stretch of time that it covers."""
    with open_database(path, cost_store.MIGRATIONS) as database:
        opened = cost_store.CostStore(database)
        start_s, end_s = opened.extent()
        edges = [start_s, *(s for gap in opened.sums(start_s, end_s).gaps for s in gap), end_s]
        stretches = zip(edges[::2], edges[1::2], strict=True)
        return {each: (opened.sums(*each).amounts, opened.charges(*each)) for each in stretches}


def write_tokens(path, tokens):
    with contextlib.closing(trusted_tokens.TrustedTokens(path.parent)) as opened:
        for each in tokens:
            opened.add(each)


def read_tokens(path):
    with contextlib.closing(trusted_tokens.TrustedTokens(path.parent)) as opened:
        return opened.load()


def write_models(path, pairs):
    with open_database(path, store.MIGRATIONS) as database:
        opened = store.ModelStore(database)
        opened.record([reported for reported, _ in pairs if reported], ())
        opened.follow(store.Survey(models=[live for _, live in pairs if live]))


def read_models(path):
    with open_database(path, store.MIGRATIONS) as database:
        return [(row.reported, row.live) for row in store.ModelStore(database).rows()]


def write_operations(path, by_request):
    with contextlib.closing(operations.Operations(path.parent)) as opened:
        for request_id, operation in by_request.items():
            opened.save(operation, request_id)


def read_operations(path):
    with contextlib.closing(operations.Operations(path.parent)) as opened:
        return {request_id: opened.by_request(request_id) for request_id in contents.OPERATIONS}


def write_recording(path, samples):
    with contextlib.closing(recording.Writer(path, 2**20)) as writer:
        for sample in samples:
            writer.append(records.line_of(sample))


def read_recording(path):
    with path.open("rb") as file:
        return list(recording.Reader(file, path.name).samples())


def write_launches(path, content):
    with launches.PendingLaunches(path.parent).editing() as edited:
        edited.revision, edited.launches = content


def read_launches(path):
    with launches.PendingLaunches(path.parent).editing() as content:
        return content.revision, content.launches


def _sqlite(module, write, read, by_version):
    return Format(module.FILE_NAME, len(module.MIGRATIONS), write, read, by_version)


FORMATS = (
    _sqlite(
        journal,
        write_journal,
        read_journal,
        {3: contents.JOURNAL, 4: contents.JOURNAL_4, 5: contents.JOURNAL_5},
    ),
    _sqlite(
        event_store,
        write_history,
        read_history,
        dict.fromkeys((1, 2), (contents.HISTORY, [])) | {3: (contents.HISTORY, contents.TIMELINE)},
    ),
    _sqlite(
        cost_store,
        write_ledger,
        read_ledger,
        {1: contents.LEDGER, 2: contents.LEDGER_2, 3: contents.LEDGER_2},
    ),
    _sqlite(
        hub_schema, hub_file.write_hub, hub_file.read_hub, {1: hub_file.HUB, 2: hub_file.HUB_2}
    ),
    _sqlite(
        trusted_tokens,
        write_tokens,
        read_tokens,
        {
            1: [
                trusted_tokens.TrustedToken(
                    bytes(32), "ml", "system:serviceaccount:ml:ray", 1, 1e11
                )
            ]
        },
    ),
    _sqlite(store, write_models, read_models, {1: contents.MODELS}),
    _sqlite(operations, write_operations, read_operations, {1: contents.OPERATIONS}),
    Format(
        "recording.gz", records.VERSION, write_recording, read_recording, {1: contents.RECORDING}
    ),
    Format(
        "record.json",
        record.FORMAT,
        lambda path, content: ClusterFolder(path.parent).write_record(content),
        lambda path: ClusterFolder(path.parent).read_record(),
        {1: contents.RECORD},
    ),
    Format(
        launches.FILE_NAME, launches.VERSION, write_launches, read_launches, {1: contents.LAUNCHES}
    ),
    Format(
        pending_resize.FILE_NAME,
        pending_resize.VERSION,
        lambda path, content: pending_resize.ResizeFile(path.parent).store(content),
        lambda path: pending_resize.ResizeFile(path.parent).load(contents.VERTEX_CLUSTER),
        {1: contents.RESIZE},
    ),
    Format(
        hub_defaults.FILE_NAME,
        hub_defaults.VERSION,
        lambda path, content: hub_defaults.KeptPolicy(path.parent).store(content),
        lambda path: hub_defaults.KeptPolicy(path.parent).load(),
        {1: hub_defaults.ServedPolicy(1, "hub:7464", "optimize_for: cost\nrates: {cpu: 0.02}\n")},
    ),
    Format(
        SCALING_HISTORY,
        stored_history.VERSION,
        lambda path, content: AutoscalerFile(path).store(stored_history.write_history(content)),
        lambda path: stored_history.read_history(AutoscalerFile(path).text),
        {1: contents.SCALING_HISTORY},
    ),
    Format(
        SHADOW_COMPARISON,
        stored_comparison.VERSION,
        lambda path, content: AutoscalerFile(path).store(
            stored_comparison.write_comparison(content)
        ),
        lambda path: stored_comparison.read_comparison(AutoscalerFile(path).text),
        {1: contents.SHADOW_COMPARISON},
    ),
)
