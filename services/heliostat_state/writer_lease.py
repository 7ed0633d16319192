"""Lets one Heliostat at a time write to a cluster, using a store that has only an atomic create.

Holders follow each other in numbered *terms*, one key for each. A term is won by creating its key,
and kept by rewriting it. No key is ever deleted, so none can be won twice.

No two clocks are compared. A holder may write for `HOLD_S` from when it asked, and a rival waits
until it has itself seen the key unchanged for `LAPSE_S`. If the two act in the same moment, at
least one sees the other: the holder rewrites its key and then looks for the next, and the rival
creates the next and then looks at the holder's.

A store that has lost its keys looks like a new cluster. A Heliostat that starts within `HOLD_S` of
such a loss can write beside the holder for the rest of that time. One that was already waiting does
not.
"""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.errors import UnavailableError
from heliostat.wire.times import duration
from heliostat_state.keys import Key, term_key

HOLD_S = 6.0
LAPSE_S = 10.0


class KeyValueStore(Protocol):
    async def get(self, key: Key) -> bytes | None: ...

    async def put(self, key: Key, value: bytes, *, overwrite: bool = True) -> bool:
        """Returns whether the key is new."""


class MemoryStore:
    def __init__(self) -> None:
        self._values: dict[Key, bytes] = {}

    async def get(self, key: Key) -> bytes | None:
        return self._values.get(key)

    async def put(self, key: Key, value: bytes, *, overwrite: bool = True) -> bool:
        is_new = key not in self._values
        if is_new or overwrite:
            self._values[key] = value
        return is_new


class _Record(NamedTuple):
    holder: str = ""
    description: str = "unknown"
    stage: str = ""


# Won, but the holder of the term before may not have stopped yet.
_ELECT = "elect"
_HOLDING = "holding"
_RELEASED = "released"


class WriterLease:
    def __init__(self, store: KeyValueStore, epoch: Callable[[], int] = lambda: 0) -> None:
        """`epoch` changes whenever the store may have been out of reach, or have lost its keys."""
        self._store = store
        self._current_epoch = epoch
        self._epoch = epoch()
        self._lock = asyncio.Lock()
        self._term = 0
        self._watched: tuple[int, bytes | None] | None = None
        self._watched_since_s = 0.0

    async def claim(self, request: state_pb.ClaimClusterRequest) -> state_pb.ClaimClusterResponse:
        async with self._lock:
            if self._epoch != self._current_epoch():
                self._epoch, self._term, self._watched = self._current_epoch(), 0, None
            answer = await self._decide(request)
            if self._epoch != self._current_epoch():
                raise UnavailableError("the GCS restarted while the claim was being made")
            return answer

    async def latest_record(self) -> bytes | None:
        """It changes every few seconds while a Heliostat holds the cluster. Nothing is written."""
        async with self._lock:
            return await self._latest()

    async def _decide(self, request: state_pb.ClaimClusterRequest) -> state_pb.ClaimClusterResponse:
        value = await self._latest()
        has_lapsed, record = self._has_lapsed(value), _read(value)
        is_own = record.holder == request.claimant_id
        if request.release:
            if is_own and record.stage == _HOLDING:
                await self._store.put(term_key(self._term), _write(request, _RELEASED))
            return state_pb.ClaimClusterResponse()
        if value is None:
            if request.saw_holder and not has_lapsed:
                return _refusal("another Heliostat held this cluster, and may yet claim it again")
            return await self._take(request, self._term, None)
        if is_own and record.stage != _RELEASED:
            if record.stage == _HOLDING or has_lapsed:
                return await self._renew(request)
            return _CONTESTED
        has_ended = record.stage == _HOLDING and record.holder in request.predecessor_ids
        if has_lapsed or has_ended or record.stage == _RELEASED:
            return await self._take(request, self._term + 1, value)
        return _refusal(f"another Heliostat holds this cluster: {record.description}")

    async def _latest(self) -> bytes | None:
        value = await self._store.get(term_key(self._term))
        if value is None and self._term:
            self._term = 0
            value = await self._store.get(term_key(0))
        while value is not None:
            if (later := await self._store.get(term_key(self._term + 1))) is None:
                break
            self._term, value = self._term + 1, later
        return value

    def _has_lapsed(self, value: bytes | None) -> bool:
        now_s = time.monotonic()
        if self._watched != (self._term, value):
            self._watched, self._watched_since_s = (self._term, value), now_s
        return now_s - self._watched_since_s >= LAPSE_S

    async def _take(
        self, request: state_pb.ClaimClusterRequest, term: int, previous: bytes | None
    ) -> state_pb.ClaimClusterResponse:
        # With no term before it there is nobody to wait for, even if the reply is lost.
        stage = _ELECT if term else _HOLDING
        if not await self._store.put(term_key(term), _write(request, stage), overwrite=False):
            return _CONTESTED
        self._term = term
        if term and await self._store.get(term_key(term - 1)) != previous:
            return _CONTESTED
        return await self._renew(request)

    async def _renew(self, request: state_pb.ClaimClusterRequest) -> state_pb.ClaimClusterResponse:
        await self._store.put(term_key(self._term), _write(request, _HOLDING))
        if await self._store.get(term_key(self._term + 1)) is not None:
            return _CONTESTED
        return state_pb.ClaimClusterResponse(hold=duration(HOLD_S))


def _refusal(detail: str) -> state_pb.ClaimClusterResponse:
    return state_pb.ClaimClusterResponse(rival=state_pb.RIVAL_HELIOSTAT, detail=detail)


_CONTESTED = _refusal("another Heliostat claimed this cluster at the same moment")


def _write(request: state_pb.ClaimClusterRequest, stage: str) -> bytes:
    record = _Record(request.claimant_id, request.description, stage)
    # No two writes are alike, which is what shows that the holder lives.
    return json.dumps(record._asdict() | {"nonce": secrets.token_hex(8)}).encode()


def _read(value: bytes | None) -> _Record:
    """One that cannot be read is somebody's, and lapses like any other."""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        fields = json.loads(value or b"")
        return _Record(*(str(fields[name])[:256] for name in _Record._fields))
    return _Record()
