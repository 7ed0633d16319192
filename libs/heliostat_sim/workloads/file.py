"""A workload from its YAML file."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from heliostat.config.fields import ConfigSection, Count, Name, Number
from heliostat.config.parsing.document import Document, read_text, shown
from heliostat.errors import InvalidInputError
from heliostat.model.demand import Bundle
from heliostat_sim.cloud.supply import Supply
from heliostat_sim.engine import DEFAULT_START_S, Simulation
from heliostat_sim.recording.records import FORMAT
from heliostat_sim.workloads.arrivals import REVIEW_S, schedule
from heliostat_sim.workloads.entries import Batches, ReplicasEntry, WorkEntry, read_entry
from heliostat_sim.workloads.job_list import read_job_list
from heliostat_sim.workloads.listed_jobs import ListedJob, schedule_listed
from heliostat_sim.workloads.values import Moment, Time, TimeSpan
from heliostat_sim.workloads.workload import MAX_JOBS, Workload

VERSION = 1
MAX_ENTRIES = 200


class _Closed(ConfigSection):
    model_config = ConfigDict(extra="forbid")


class _CapacityChange(_Closed):
    at: Time
    capacity: Count | None = None


class _SupplyEntry(_Closed):
    """Only the keys that are given are used."""

    boot: TimeSpan | None = None
    delete: Time = 0.0
    capacity: Count | None = None
    capacity_changes: list[_CapacityChange] = Field(default_factory=list, max_length=10_000)
    refuses: bool = False
    preemptions_per_hour: Annotated[Number, Field(le=60)] = 0.0
    notice: Time = 0.0

    def over(self, supply: Supply) -> Supply:
        renamed = {"delete": "delete_s", "notice": "notice_s"}
        given = self.model_fields_set & _SupplyEntry.model_fields.keys()
        changes: dict[str, Any] = {renamed.get(key, key): getattr(self, key) for key in given}
        if "capacity_changes" in given:
            changes["capacity_changes"] = tuple((c.at, c.capacity) for c in self.capacity_changes)
        return replace(supply, **changes)


class _CloudEntry(_SupplyEntry):
    node_types: dict[Name, object] = Field(default_factory=dict)


class _File(_Closed):
    version: object
    name: Name | None = None
    description: Annotated[str, Field(max_length=2000)] = ""
    duration: Time
    start: Moment = DEFAULT_START_S
    provider: object = None
    work: list[object] = Field(default_factory=list, max_length=MAX_ENTRIES)
    jobs: Name | None = None


def load_workload(path: Path) -> Workload:
    if path.suffix.lower() == ".csv":
        raise InvalidInputError(
            f"{path} is a job list, not a workload; name it in a YAML file such as "
            f"`{{version: {VERSION}, duration: 8h, jobs: {path.name}}}`"
        )
    return parse_workload(read_text(path), str(path))


def parse_workload(text: str, source: str) -> Workload:
    """A job list is looked for in the folder of `source`."""
    if FORMAT in text[:100].partition("\n")[0] and text.startswith("{"):
        raise InvalidInputError(f"{source} is a recording that was unpacked; gzip it again")
    document = Document.parse(text, source)
    _check_version(document)
    file = document.validate(_File)
    if not file.duration:
        raise document.error("must be above 0", "duration")
    if not (file.work or file.jobs):
        raise document.error("must have an entry, unless `jobs` names a job list", "work")
    entries: dict[str, WorkEntry] = {}
    for index in range(len(file.work)):
        entry = read_entry(document.part("work", index), entries, file.duration)
        entries[entry.name] = entry
    provider = document.part("provider").validate(_CloudEntry)
    default = provider.over(Supply())
    load_s, jobs = _size(document, entries, file.duration)
    listed: list[ListedJob] = []
    job_list = None
    if file.jobs:
        path = Path(source).parent / file.jobs
        listed, job_list = read_job_list(path, file.duration, MAX_JOBS - jobs)
    for job in (job for job in listed if job.at_s < file.duration):
        runs_s, bundles = min(job.runs_s, file.duration - job.at_s), job.work.bundles
        load_s[bundles[0]] += runs_s * len(bundles)
        jobs += len(bundles)
    return Workload(
        name=file.name or Path(source).stem,
        description=" ".join(file.description.split()),
        duration_s=file.duration,
        start_s=file.start,
        schedule=partial(_schedule, list(entries.values()), listed, file.duration),
        load_s=load_s,
        jobs=jobs,
        default_supply=default,
        supplies={
            name: document.part("provider", "node_types", name).validate(_SupplyEntry).over(default)
            for name in provider.node_types
        },
        job_list=job_list,
    )


def _schedule(
    entries: list[WorkEntry], listed: list[ListedJob], duration_s: float, simulation: Simulation
) -> int:
    jobs = schedule(entries, duration_s, simulation)
    return jobs + schedule_listed(listed, duration_s, simulation)


def _check_version(document: Document) -> None:
    if document.data is None:
        raise document.error("the file is empty")
    if not isinstance(document.data, dict):
        return
    if document.data.keys() & {"available_node_types", "apiVersion"}:
        raise document.error("this is a cluster's config, not a workload; it goes after --config")
    version = document.data.get("version")
    if version is None:
        raise document.error(f"this key is required; write `version: {VERSION}`", "version")
    if version is True or version not in (VERSION, str(VERSION)):
        cause = f"this Heliostat reads version {VERSION}, not {shown(version)}"
        raise document.error(cause, "version")


def _size(
    document: Document, entries: dict[str, WorkEntry], duration_s: float
) -> tuple[defaultdict[Bundle, float], float]:
    """The expected load and jobs, so that the limit is checked before anything is drawn."""
    load_s: defaultdict[Bundle, float] = defaultdict(float)
    batches: dict[str, float] = {}
    jobs: dict[str, float] = {}
    size = 0.0
    for index, (name, entry) in enumerate(entries.items()):
        span_s = min(entry.until, duration_s) - entry.at
        if isinstance(entry, ReplicasEntry):
            rises = [max(b - a, 0) for a, b in pairwise([*entry.levels, entry.levels[0]])]
            size += max(entry.levels) + fmean(rises) * span_s / max(entry.every, REVIEW_S)
            size += fmean(entry.levels) * entry.noise / 5 * span_s / REVIEW_S
            load_s[entry.bundle()] += fmean(entry.levels) * span_s
        elif isinstance(entry, Batches):
            if entry.follows is not None:
                batches[name] = batches[entry.follows]
            elif entry.per_hour is not None:
                batches[name] = entry.per_hour * span_s / 3600
            else:
                batches[name] = math.ceil(span_s / (entry.every or span_s))
            jobs[name] = fmean(entry.count) * jobs.get(entry.after_each or "", batches[name])
            bundles = jobs[name] * len(entry.template.bundles)
            size += max(bundles, batches[name])
            share = fmean(entry.daily) / max(entry.daily) if entry.daily else 1.0
            load_s[entry.bundle()] += share * bundles * min(entry.runs.mean_s, span_s)
        if size > MAX_JOBS:
            cause = f"with this entry there are about {size:,.0f} tasks, actors and bundles"
            raise document.error(f"{cause}; the limit is {MAX_JOBS:,}", "work", index)
    return load_s, size
