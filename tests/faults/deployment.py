"""One whole Heliostat: the real state, instances and autoscaler services, each a process."""

import asyncio
import shutil

from heliostat.config.diagnostics import Config
from heliostat.model.write_status import Mode
from heliostat.notify import Version
from heliostat.rpc.auth import Security
from heliostat.rpc.channel import Peer
from heliostat_autoscaler.service import AutoscalerService
from heliostat_instances.service import open_service
from heliostat_state.service import StateService
from tests.faults import gcs
from tests.faults.network import TELEMETRY_ADDRESS, Process
from tests.faults.provider_link import ProviderLink

SERVICES = ("state", "instances", "autoscaler")
# Longer than a service takes to stop.
RESTART_S = 2.5


class ConfigFile:
    def __init__(self, simulation):
        self._simulation = simulation
        self._version = Version()

    @property
    def initial(self):
        return Config(self._simulation.spec)

    def write(self, spec):
        self._simulation.set_spec(spec)
        self._version.advance()

    async def follow(self, deliver):
        async for _ in self._version.follow():
            deliver(self.initial)


class Deployment:
    def __init__(self, world, name):
        self.name = name
        self.mode = Mode.ACTIVE
        self.processes = {}
        self._journals_lost = 0
        self._world = world
        self.state_dir = world.folder / name
        self._roots = {}

    def address(self, service):
        return f"{service}-{self.name}.invalid:1"

    def peer(self, service):
        return Peer(f"the {service} service", self.address(service), Security())

    def is_up(self, service):
        return service in self._roots and not self._roots[service].done()

    def start(self, *services):
        for service in services:
            if not self.is_up(service):
                process = self.processes[service] = Process(f"{service}-{self.name}", self)
                self._roots[service] = process.spawn(self._live(service, process))

    def stop(self, *services):
        """As SIGTERM."""
        for service in filter(self.is_up, services):
            self._roots[service].cancel()

    def restart(self, service):
        self.stop(service)
        self._world.chance.expect(RESTART_S)
        self._world.loop.call_later(RESTART_S, self.start, service)

    def kill(self, *services):
        for service in filter(self.is_up, services):
            self.processes[service].kill()

    def delete_journal(self):
        self._journals_lost += 1
        shutil.rmtree(self.state_dir, ignore_errors=True)

    async def _live(self, service, process):
        world = self._world
        telemetry = Peer("the telemetry service", TELEMETRY_ADDRESS, Security())
        clock = asyncio.get_running_loop().time
        world.trace.say("starts")
        try:
            if service == "state":
                await self._serve(service, process, StateService(gcs.ADDRESS))
            elif service == "instances":
                process.journal, process.mode = (self.name, self._journals_lost), self.mode
                with open_service(
                    world.config,
                    self.state_dir,
                    self.peer("state"),
                    telemetry,
                    gcs_address=gcs.ADDRESS,
                    mode=self.mode,
                    provider=ProviderLink(world, process),
                    clock=clock,
                ) as instances:
                    await self._serve(service, process, instances)
            else:
                peers = self.peer("state"), self.peer("instances"), telemetry
                await self._serve(service, process, AutoscalerService(*peers, clock=clock))
        except Exception as error:
            if process.alive:
                world.trace.violate("error", f"{process.name} died of {error!r}")
        finally:
            process.kill()

    async def _serve(self, name, process, service):
        service.register(process)
        self._world.network.listening[self.address(name)] = process
        await service.run()
