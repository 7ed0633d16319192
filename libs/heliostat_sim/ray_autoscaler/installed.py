"""Whether the installed Ray can be simulated. This module loads without Ray.

The stand-ins replace private parts of Ray, which change between releases. So on a release that they
were not tested with, Ray's autoscaler must first pass a short trial.
"""

import re
from importlib import metadata

from heliostat.errors import UnsupportedError
from heliostat.model.demand import Bundle
from heliostat.model.resources import UNIT, to_shape
from heliostat.model.spec import ClusterSpec, NodeType
from heliostat.ray_versions import NEWEST_TESTED
from heliostat_sim.engine import Controller, Simulation
from heliostat_sim.ray.jobs import Work

OLDEST_TESTED = (2, 58)


def check_installed_ray() -> str:
    """Raises `UnsupportedError` if it does not fit. Returns a warning, which may be empty."""
    try:
        version = metadata.version("ray")
    except metadata.PackageNotFoundError:
        raise UnsupportedError(
            "simulating Ray's autoscaler needs Ray, which the container image lacks; elsewhere, "
            "install the `ray` extra, heliostat[ray]"
        ) from None
    tested = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST_TESTED, NEWEST_TESTED))
    release = tuple(map(int, re.findall("[0-9]+", version)[:2]))
    is_tested = OLDEST_TESTED <= release <= NEWEST_TESTED
    try:
        from heliostat_sim.ray_autoscaler.controller import RayController

        if not is_tested:
            _try_out(RayController(), RayController(literal=True))
    except Exception as error:
        raise UnsupportedError(
            f"the simulator cannot run the autoscaler of Ray {version} ({error}); install Ray "
            f"{tested} where you run `simulate`, whichever Ray your cluster has"
        ) from error
    if is_tested:
        return ""
    return f"the simulator was tested with the autoscaler of Ray {tested}, and this is {version}"


def _try_out(*controllers: Controller) -> None:
    cpu = {"CPU": UNIT}
    types = {"head": NodeType("head", {}, 0), "worker": NodeType("worker", cpu, 2)}
    spec = ClusterSpec("trial", "process", types, "head", max_workers=2, idle_timeout_s=10)
    calls = []
    for controller in controllers:
        simulation = Simulation(spec, controller)
        job = simulation.ray.submit(Work((Bundle(to_shape(cpu)),), 10))
        simulation.run_for(150)
        if job.end_s is None or len(simulation.provider.machines) > 1:
            raise UnsupportedError("in a trial, it did not add a node and remove it again")
        calls.append(simulation.provider.calls)
    if any(each != calls[0] for each in calls):
        raise UnsupportedError("in a trial, skipping its quiet rounds changed what it did")
