"""`--record` in a running Heliostat."""

import asyncio
import contextlib
import json
import time

import pytest
from structlog.testing import capture_logs

from heliostat.errors import InvalidInputError
from heliostat.feeds.fleet import FleetFeed
from heliostat.feeds.snapshot import SnapshotFeed
from heliostat.model.demand import Strategy
from heliostat_instances.providers.process.head import LocalHead
from heliostat_server import recorder
from heliostat_sim.ray.jobs import JobKind
from heliostat_sim.recording.file import Reader, Writer
from heliostat_sim.recording.replay import load_recording
from heliostat_state.service import StateService
from tests.cli.processes import heliostat
from tests.e2e.cluster import Cluster
from tests.state.stand_in import stand_in_gcs
from tests.support.hosting import hosted
from tests.support.values import bundle, spec_of
from tests.support.waiting import eventually, wait_until


def samples(path):
    with contextlib.suppress(InvalidInputError, FileNotFoundError), path.open("rb") as file:
        return list(Reader(file, "it").samples())
    return []


def latest_loads(path):
    """For each node of the last session, whether any of it is used."""
    used = {}
    for sample in samples(path):
        used = {} if sample.first else used
        used |= {load.node: bool(load.used or load.reserved) for load in sample.loads}
    return used.values()


@contextlib.asynccontextmanager
async def recording(writer, monkeypatch):
    """Yields a stand-in GCS, the recorder's task and the log."""
    monkeypatch.setattr(recorder, "WRITE_INTERVAL_S", 0.5)
    monkeypatch.setattr(recorder, "SAMPLE_INTERVAL_S", 0.01)
    async with stand_in_gcs() as gcs, hosted(lambda _: [StateService(gcs.address)]) as peer:
        with contextlib.closing(writer), capture_logs() as logs:
            service = recorder.Recorder(writer, SnapshotFeed(peer, time.time), FleetFeed(peer))
            task = asyncio.create_task(service.run())
            try:
                yield gcs, task, logs
            finally:
                task.cancel()
                await asyncio.wait([task])


@pytest.mark.virtual_time
async def test_at_its_limit_recording_stops_with_a_warning_and_no_failure(tmp_path, monkeypatch):
    path = tmp_path / "load.gz"
    async with recording(Writer(path, 50), monkeypatch) as (_, task, logs):
        await asyncio.wait_for(task, 30)
    [warning] = [entry for entry in logs if entry["event"] == "recording_stopped"]
    assert "limit of 50 bytes" in warning["detail"]
    assert path.stat().st_size == 0


@pytest.mark.virtual_time
async def test_after_a_failed_write_recording_begins_a_new_session(tmp_path, monkeypatch):
    class FullOnce(Writer):
        def append(self, lines):
            self.append = super().append
            raise OSError("the disk is full")

    path = tmp_path / "load.gz"
    async with recording(FullOnce(path, 2**20), monkeypatch) as (_, _, logs):
        first, *_ = await eventually(lambda: samples(path), "a sample")
    assert (first.first, len(first.joined)) == (True, 2)
    assert any("the disk is full" in entry.get("detail", "") for entry in logs)


def test_a_file_that_is_no_recording_stops_the_start_and_is_kept(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("mine")
    done = heliostat("serve", "autoscaler", "--listen", "127.0.0.1:0", "--record", path)
    assert done.returncode == 2
    assert "is not a recording" in done.stderr
    assert path.read_text() == "mine"


@pytest.mark.ray
def test_real_work_is_recorded_across_a_sigkill_and_replayed(tmp_path):
    path = tmp_path / "load.gz"

    def recorded(test, what):
        wait_until(lambda: any(map(test, samples(path))), what)

    with LocalHead() as head, contextlib.closing(Cluster(head, tmp_path)) as cluster:
        cluster.configure({"small": {"resources": {"CPU": 4}, "max_workers": 1}})
        server = cluster.run("--record", path)
        cluster.boot_hold.touch()
        cluster.driver("submit_tasks", count=3, num_cpus=1)
        cluster.driver("create_group", bundles=[{"CPU": 0.5}] * 2, strategy="STRICT_PACK")
        recorded(lambda each: each.requests and each.requests[0][1] == 3, "the tasks")
        recorded(lambda each: each.gangs, "the group")
        cluster.boot_hold.unlink()
        cluster.wait_for_tasks(3)
        recorded(lambda each: each.requests == (), "the queue to empty")
        server.kill()
        config = cluster.config.rename(tmp_path / "kept.yaml")
        observer = cluster.run("--record", path)
        wait_until(lambda: sum(each.first for each in samples(path)) == 2, "a second session")
        cluster.driver("finish_tasks")
        cluster.driver("remove_group")
        wait_until(lambda: not any(latest_loads(path)), "the work to end")
        assert observer.terminate() == 0

    workload = load_recording(path)
    assert 1 <= workload.supplies["small"].boot.median_s < workload.duration_s
    simulation, _ = workload.begin(spec_of(), None)
    simulation.run_for(workload.duration_s)
    work = [job.work for job in simulation.ray.jobs if job.work.kind is not JobKind.ACTOR]
    assert sorted((each.kind.name, each.strategy, each.bundles) for each in work) == [
        ("GROUP", Strategy.STRICT_PACK, (bundle({"CPU": 0.5}),) * 2),
        *[("TASK", Strategy.PACK, (bundle({"CPU": 1}),))] * 3,
    ]
    assert all(0 < each.duration_s < workload.duration_s for each in work)
    done = heliostat("simulate", path, "--config", config, "--boot", "1s", "--output", "json")
    report = json.loads(done.stdout)
    assert (report["runs"][0]["never_ran"], report["runs"][0]["peak_nodes"]) == (0, 1)
    assert "It cannot know" in report["notes"][0]
