"""Invariants: one Heliostat acts at a time, and not while it is paused or may only scale up."""

import math

from heliostat.model.provider import GroupChange
from heliostat.model.write_status import Mode
from heliostat.wire.times import seconds

ONE_WRITER = "one writer"
PAUSE = "pause"
TWO_CLAIMS = "allowed: two claims after the GCS lost its keys"


class Restraint:
    def __init__(self, world):
        self._world = world
        self._trace = world.trace
        self._asked_s = {}
        self._claims = {}
        """By process: until when it may write, and how many losses of the GCS's keys came first."""
        self._pauses = {}
        """By journal, since a pause lasts only as long as that does."""
        self._begun = set()
        self._last_writer = None
        world.network.on_sent.append(self._sent)
        world.network.on_served.append(self._served)
        world.network.on_answered.append(self._answered)
        world.on_write_sent.append(self._writes)

    def _writes(self, write):
        only_restarts = all(
            group == GroupChange(write.shown.targets.get(name), restart=group.restart)
            and group.restart
            for name, group in write.change.groups.items()
        )
        self._acts(write.sender, "wrote to the provider", even_if_paused=only_restarts)

    def _sent(self, call):
        world, process = self._world, call.caller
        if call.method == "ClaimCluster":
            self._asked_s[process] = world.now_s, world.gcs.key_losses
            if call.request.release:
                self._claims.pop(process, None)
        elif call.method == "DrainNode" and process.journal is not None:
            if process.mode is Mode.SCALE_UP_ONLY:
                self._trace.violate(PAUSE, "a node was drained in scale-up-only mode")
            node_id, history = call.request.node_id.hex(), world.cloud.model.history
            machine = next(m for m in history if any(node.id == node_id for node in m.nodes))
            # Once one host has been asked, the others of its replica follow whatever happens.
            if (process, machine.replica_id) not in self._begun:
                self._acts(process, f"drained {machine.id}")
            if machine.replica_id:
                self._begun.add((process, machine.replica_id))

    def _served(self, call):
        if call.server.journal is not None and call.method == "Pause":
            self._pauses[call.server.journal] = self._world.now_s + seconds(call.request.duration)
        elif call.server.journal is not None and call.method == "Resume":
            self._pauses.pop(call.server.journal, None)

    def _answered(self, call):
        if call.method != "ClaimCluster":
            return
        self._claims.pop(call.caller, None)
        if call.response.HasField("hold"):
            asked_s, key_losses = self._asked_s[call.caller]
            self._claims[call.caller] = asked_s + seconds(call.response.hold), key_losses

    def _acts(self, process, deed, even_if_paused=False):
        world = self._world
        if not even_if_paused and world.now_s < self._pauses.get(process.journal, -math.inf):
            self._trace.violate(PAUSE, f"{process.name} {deed} while it was paused")
        holders = {p: c for p, c in self._claims.items() if p.alive and world.now_s < c[0]}
        if process not in holders:
            self._trace.violate(ONE_WRITER, f"{process.name} {deed} without a claim")
        elif len(holders) > 1 and any(n < world.gcs.key_losses for _, n in holders.values()):
            self._trace.note(TWO_CLAIMS)
        elif len(holders) > 1:
            self._trace.violate(ONE_WRITER, f"{process.name} {deed} while another had a claim")
        if self._last_writer not in (None, process.site):
            self._trace.note("the other Heliostat takes over")
        self._last_writer = process.site
