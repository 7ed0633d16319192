"""How old the facts are that each process has been given, as seen on the wire.

No autoscaler can act on what it has not been told yet. The invariants allow for exactly that.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from heliostat.api.state.v1 import state_pb2


@dataclass
class Told:
    ray_s: float = -math.inf
    """When the GCS gave the latest snapshot that has reached the process."""
    provider_s: float = -math.inf
    machines_s: float = -math.inf
    """The earlier of the two, for the latest pair that an instances service had together."""


class Knowledge:
    def __init__(self, world):
        self.of = defaultdict(Told)
        self._timeline = world.simulation.timeline
        world.network.on_served.append(self._served)
        world.network.on_answered.append(self._answered)
        world.on_observed.append(self._observed)

    def _observed(self, process, observation, read_s):
        self.of[process].provider_s = read_s

    def _served(self, call):
        if call.method == "GetClusterStatus":
            call.as_of_s = self._timeline.now_s
        elif call.method == "GetSnapshot":
            call.as_of_s = self.of[call.server].ray_s
        elif call.method == "GetFleet":
            call.as_of_s = self.of[call.server].machines_s

    def _answered(self, call):
        told = self.of[call.caller]
        if call.method == "GetClusterStatus":
            told.ray_s = call.as_of_s
        elif call.method == "GetFleet":
            told.machines_s = call.as_of_s
        elif call.method == "GetSnapshot":
            snapshot = call.response.snapshot
            told.ray_s = call.as_of_s
            if told.provider_s > -math.inf and snapshot.freshness == state_pb2.FRESHNESS_FRESH:
                told.machines_s = min(told.provider_s, told.ray_s)
