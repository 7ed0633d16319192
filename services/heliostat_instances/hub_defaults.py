"""Follows the hub's default policy, which the telemetry service relays, and keeps a copy of it."""

import asyncio
from collections.abc import Callable
from pathlib import Path

import msgspec
import structlog

from heliostat.api.hub.v1 import relay_pb2, relay_pb2_grpc
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.config.hub_defaults import read_defaults
from heliostat.disk import StateFile
from heliostat.errors import HeliostatError, InvalidInputError, UnsupportedError
from heliostat.feeds.events import EventSink
from heliostat.model.reason import Code, Reason
from heliostat.rpc.channel import Peer
from heliostat_instances.fleet_store import FleetStore
from heliostat_instances.providers.state_file import read_kept

log = structlog.get_logger()

FILE_NAME = "hub-defaults.json"
VERSION = 1
POLL_S = 5.0
# A telemetry service that runs by itself can be restarted with a hub.
POLL_WITHOUT_HUB_S = 300.0
# The relay has no answer until it has reached the hub, which usually takes a moment.
FIRST_RETRY_S, LONGEST_RETRY_S = 0.25, 30.0

_UNAPPLIED, _FAULT = "hub_defaults_unapplied", "hub_defaults_fault"


class ServedPolicy(msgspec.Struct, frozen=True):
    version: int = VERSION
    hub_address: str = ""
    policy: str = ""
    """As the hub served it, so that a later Heliostat finds the keys that this one left out."""


class KeptPolicy:
    def __init__(self, state_dir: Path) -> None:
        self._file = StateFile(state_dir / FILE_NAME)

    def load(self) -> ServedPolicy | None:
        return read_kept(self._file.path, ServedPolicy, VERSION)

    def store(self, served: ServedPolicy) -> None:
        self._file.store(msgspec.json.encode(served) if served.policy else None)


class HubDefaultsFollower:
    def __init__(
        self,
        store: FleetStore,
        telemetry: Peer,
        state_dir: Path,
        events: EventSink,
        clock: Callable[[], float],
    ) -> None:
        """Puts the copy in force, so that the first round after a restart has it."""
        self._store = store
        self._peer = telemetry
        self._kept = KeptPolicy(state_dir)
        self._events = events
        self._clock = clock
        self._seen: ServedPolicy | None = None
        try:
            if kept := self._kept.load():
                self._use(kept)
        except HeliostatError as error:
            store.report(_FAULT, f"no defaults are used until the hub answers: {error}")

    async def run(self) -> None:
        method = relay_pb2_grpc.HubRelayServiceStub(self._peer.channel).GetDefaultPolicy
        retry_s = FIRST_RETRY_S
        while True:
            try:
                reply = await self._peer.call(method, relay_pb2.GetDefaultPolicyRequest())
            except UnsupportedError:
                self._take(ServedPolicy())
                await asyncio.sleep(POLL_WITHOUT_HUB_S)
            except HeliostatError:
                # `Status.hub` says why the hub cannot be reached.
                await asyncio.sleep(retry_s)
                retry_s = min(2 * retry_s, LONGEST_RETRY_S)
            else:
                self._take(ServedPolicy(VERSION, reply.hub_address, reply.policy))
                retry_s = FIRST_RETRY_S
                await asyncio.sleep(POLL_S)

    def _take(self, served: ServedPolicy) -> None:
        if served == self._seen:
            return
        self._seen = served
        try:
            is_news = self._use(served)
        except InvalidInputError as error:
            # An escape in a key can make half a character, which protobuf would refuse.
            cause = str(error).encode(errors="backslashreplace").decode()
            message = f"the hub's defaults stay as they were: {cause}"
            self._store.report(_FAULT, message)
            self._emit(Reason(Code.CONFIG_INVALID, message))
            return
        self._kept.store(served)
        if not is_news:
            return
        if self._store.spec.hub_defaults:
            message = f"a new default policy from the hub at {served.hub_address} is in use"
        elif served.hub_address:
            message = f"the hub at {served.hub_address} no longer has a default policy"
        else:
            message = "the cluster no longer has a hub, so the hub's default policy is dropped"
        log.info("hub_defaults_changed", detail=message)
        self._emit(Reason(Code.CONFIG_LOADED, message))

    def _use(self, served: ServedPolicy) -> bool:
        """Returns whether the defaults have changed."""
        defaults, warning = None, None
        if served.policy:
            defaults, warning = read_defaults(served.policy, served.hub_address)
        self._store.report(_FAULT, None)
        self._store.report(_UNAPPLIED, warning)
        return self._store.set_hub_defaults(defaults)

    def _emit(self, reason: Reason) -> None:
        self._events.emit(telemetry_pb2.EVENT_KIND_CONFIG, reason, self._clock())
