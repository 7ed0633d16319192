"""The `Provider` that the instances service is given: the cloud, at the end of a bad link."""

import asyncio
from dataclasses import dataclass, replace

from heliostat.errors import HeliostatError, UnavailableError
from heliostat.model.provider import Change, Observation
from heliostat.model.spec import ClusterSpec
from heliostat_instances.reconciler import PROVIDER_TIMEOUT_S
from tests.faults.network import Process
from tests.faults.virtual_time import settle

GATHER_S = 0.05


@dataclass(eq=False)
class Write:
    """A change, with what was true and what its sender had been shown when it was sent."""

    sender: Process
    change: Change
    time_s: float
    spec: ClusterSpec
    shown: Observation


class ProviderLink:
    def __init__(self, world, process):
        self.capabilities = world.cloud.model.capabilities
        self._world = world
        self._cloud = world.cloud
        self._process = process
        self._shown = None
        self._version = None

    async def observe(self):
        def read():
            self._version = self._cloud.version
            return self._cloud.observe(), self._world.now_s

        self._shown, read_s = await self._call("provider read", read)
        for call in self._world.on_observed:
            call(self._process, self._shown, read_s)
        return self._shown

    async def apply(self, change, spec):
        world = self._world
        write = Write(self._process, change, world.now_s, world.simulation.spec, self._shown)
        self._process.require_alive()
        for call in world.on_write_sent:
            call(write)

        def carry_out():
            if not world.chance.strikes("provider write: half applied"):
                return self._cloud.apply(write, change.groups)
            self._cloud.apply(write, self._part_of(change))
            raise UnavailableError("the provider failed half way")

        return await self._call("provider write", carry_out)

    async def wait_for_change(self):
        while self._version == self._cloud.version:
            await self._world.provider_news.wait()
        await asyncio.sleep(GATHER_S)

    async def close(self):
        pass

    def _part_of(self, change):
        """Some groups, some of their removals, and a target that goes some of the way."""
        random, groups = self._world.random, {}
        for name, group in change.groups.items():
            if random.random() < 0.7:
                ends = sorted((self._shown.targets.get(name, 0), group.target))
                removed = tuple(each for each in group.remove if random.random() < 0.5)
                groups[name] = replace(group, target=random.randint(*ends), remove=removed)
        return groups

    async def _call(self, link, effect):
        self._process.require_alive()
        loop = asyncio.get_running_loop()
        fate = self._world.chance.fate(link, self._process, PROVIDER_TIMEOUT_S)
        answer = loop.create_future()

        def arrive(back_s):
            try:
                outcome = effect()
            except HeliostatError as error:
                outcome = error
            if back_s == 0:
                settle(answer, outcome)
            elif back_s is not None:
                loop.call_later(back_s, settle, answer, outcome)

        if fate.arrives:
            loop.call_later(fate.there_s, arrive, fate.back_s)
        if fate.again_s is not None:
            loop.call_later(fate.again_s, arrive, None)
        if fate.breaks_s is not None:
            loop.call_later(fate.breaks_s, settle, answer, UnavailableError("the link broke"))
        return await answer
