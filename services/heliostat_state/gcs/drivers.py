"""Finds the drivers that run.

A GCS cannot list only the jobs that run. Once it has had too many jobs for one reply, the drivers
are picked from its live workers instead. Until then, the list of jobs is usually the shorter one.
"""

from typing import NamedTuple

from heliostat.api.ray.v1 import gcs_pb2
from heliostat.errors import UnavailableError
from heliostat.pacing import Pacer
from heliostat_state.gcs import listing
from heliostat_state.gcs.listing import WORKERS, ListSize, read_bounded_list
from heliostat_state.gcs.tables import JOB_ID_BYTES, Tables, TooManyJobsError


class Driver(NamedTuple):
    job_id: bytes
    node_id: bytes


async def running_drivers(tables: Tables, pacer: Pacer) -> list[Driver]:
    """An incomplete answer raises a `HeliostatError`."""
    try:
        jobs = tables.all_jobs(pacer)
        return [Driver(x.job_id, x.driver_address.node_id) async for x in jobs if not x.is_dead]
    except TooManyJobsError:
        return await _among_workers(tables, pacer)


async def _among_workers(tables: Tables, pacer: Pacer) -> list[Driver]:
    request = gcs_pb2.GetAllWorkerInfoRequest()
    request.filters.is_alive = True
    workers = await read_bounded_list(
        tables.client, WORKERS, request, pacer, ListSize(), listing.MAX_REPLY_BYTES
    )
    if workers.is_cut_off:
        raise UnavailableError("the GCS has too many past jobs and live workers to list either")
    addresses = (x.worker_address async for x in workers if x.worker_type == gcs_pb2.DRIVER)
    # A driver's worker id begins with its job's id.
    return [Driver(x.worker_id[:JOB_ID_BYTES], x.node_id) async for x in addresses]
