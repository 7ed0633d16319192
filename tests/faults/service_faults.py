"""Faults of the services themselves, and what an operator does to them."""

import contextlib

from heliostat.api.autoscaler.v1 import autoscaler_pb2, autoscaler_pb2_grpc
from heliostat.errors import HeliostatError
from heliostat.model.write_status import Mode
from heliostat.wire.times import duration
from tests.faults import gcs
from tests.faults.deployment import SERVICES, Deployment

PAUSE_S = 15


def delete_journal(world):
    deployment = world.deployments[0]
    deployment.delete_journal()
    return world.crashes.arm(deployment, ("instances",))


def crash(*services):
    return lambda world: world.crashes.arm(world.random.choice(world.deployments), services)


def start_second_loop(world):
    deployment, leaves = world.deployments[0], world.random.random() < 0.5
    deployment.start("second loop")
    return lambda: leaves and deployment.stop("second loop")


def start_second_heliostat(world):
    """It has its own journal and state service. The first then goes on, crashes or is stopped."""
    if len(world.deployments) > 1:
        return None
    first, second, outcome = world.deployments[0], Deployment(world, "b"), world.random.random()
    world.deployments.append(second)
    # So that the calls by which the two claim the cluster can interleave.
    world.network.nearby.discard(gcs.ADDRESS)
    second.start(*SERVICES)
    if outcome < 0.4:
        world.loop.call_later(world.random.uniform(0, 5), first.restart, "instances")
    elif outcome < 0.8:
        return world.crashes.arm(first, SERVICES, down_s=20)
    return lambda: None


def pause(world):
    peer = world.deployments[0].peer("autoscaler")
    stub = autoscaler_pb2_grpc.AutoscalerServiceStub(peer.channel)

    async def ask(method, request):
        with contextlib.suppress(HeliostatError):
            await peer.call(method, request)

    world.chance.expect(PAUSE_S)
    world.operator.spawn(ask(stub.Pause, autoscaler_pb2.PauseRequest(duration=duration(PAUSE_S))))
    return lambda: world.operator.spawn(ask(stub.Resume, autoscaler_pb2.ResumeRequest()))


def only_scale_up(world):
    deployment = world.deployments[0]

    def restart_as(mode):
        deployment.mode = mode
        deployment.restart("instances")

    restart_as(Mode.SCALE_UP_ONLY)
    return lambda: restart_as(Mode.ACTIVE)


SERVICE_FAULTS = {
    "the journal is deleted": delete_journal,
    "the instances service crashes": crash("instances"),
    "the autoscaler crashes": crash("autoscaler"),
    "the state service crashes": crash("state"),
    "all services crash": crash(*SERVICES),
    "a second loop starts": start_second_loop,
    "a second Heliostat starts": start_second_heliostat,
    "a pause": pause,
    "a restart in scale-up-only mode": only_scale_up,
}
