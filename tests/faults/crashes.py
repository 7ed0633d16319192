"""Kills services at an await. At a random time they would nearly always be found asleep."""

from dataclasses import dataclass

from tests.faults.deployment import Deployment

# A write passes through about this many turns of the event loop, from the call to the next read.
MAX_TURNS = 40
MAX_WAIT_S = 20

_OCCASIONS = {"provider": "a provider write", "ApplyPlan": "a plan", "DrainNode": "a drain"}


@dataclass(eq=False)
class _Crash:
    deployment: Deployment
    services: tuple
    occasion: str
    turns: int
    down_s: float


class Crashes:
    def __init__(self, world):
        self._world = world
        self._armed = []
        self._lit = []
        world.loop.between_turns.append(self._count_down)
        world.on_write_sent.append(lambda write: self._light("provider"))
        world.network.on_sent.append(lambda call: self._light(call.method))

    def arm(self, deployment, services, down_s=None):
        """Kill these some turns after a coming write. Returns what ends the wait for that write."""
        random = self._world.random
        occasion, turns = random.choice(list(_OCCASIONS.values())), random.randrange(MAX_TURNS)
        down_s = down_s or random.choice((0.1, 1, 5, 12))
        self._armed.append(crash := _Crash(deployment, services, occasion, turns, down_s))
        self._world.loop.call_later(random.uniform(0, MAX_WAIT_S), self._stop_waiting, crash)
        return lambda: self._stop_waiting(crash)

    def _stop_waiting(self, crash):
        if crash in self._armed:
            crash.occasion = "no write"
            self._armed.remove(crash)
            self._lit.append(crash)
            self._world.chance.expect(MAX_TURNS / 10)

    def _light(self, method):
        for crash in [each for each in self._armed if each.occasion == _OCCASIONS.get(method)]:
            self._armed.remove(crash)
            self._lit.append(crash)

    def _count_down(self):
        for crash in list(self._lit):
            crash.turns -= 1
            if crash.turns < 0:
                self._lit.remove(crash)
                self._kill(crash)

    def _kill(self, crash):
        world, deployment = self._world, crash.deployment
        for service in filter(deployment.is_up, crash.services):
            world.trace.note(f"{service} killed during {crash.occasion}", deployment.name)
            deployment.kill(service)
            world.chance.expect(crash.down_s)
            world.loop.call_later(crash.down_s, deployment.start, service)
