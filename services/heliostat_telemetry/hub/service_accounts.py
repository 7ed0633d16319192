"""Lets senders in by their service account tokens, with few calls to the API server.

Kubernetes stops vouching for a token when its pod or its service account is deleted, and that is
just when a sidecar says goodbye. So a token stays good for some minutes after it last passed a
review, whatever later reviews say. Those run in the background, and a known sender never waits.
A restart of the hub neither ends those minutes nor adds to them.

Reviews queue by namespace, so that a flood from one delays no other. A token's signature proves
its namespace. Tokens whose signatures cannot be checked share one queue.
"""

import asyncio
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import structlog

from heliostat.errors import HeliostatError, UnauthenticatedError, UnavailableError
from heliostat.kubernetes.service_account import ServiceAccountToken
from heliostat.rpc.hub_connection import HUB_AUDIENCE
from heliostat_telemetry.hub.grant import Grant
from heliostat_telemetry.hub.readers import digest_of
from heliostat_telemetry.hub.signing_keys import SigningKeys
from heliostat_telemetry.hub.trusted_tokens import TrustedToken, TrustedTokens

log = structlog.get_logger()

REVIEW_AGAIN_S = 120.0
TRUSTED_S = 300.0
REFUSED_S = 10.0
MAX_TRUSTED_TOKENS = 20_000
MAX_REFUSED_TOKENS = 2_000
MAX_REVIEWS_AT_ONCE = 8
MAX_QUEUE_REVIEWS_AT_ONCE = 2
MAX_QUEUE_LENGTH = 1_000
# After a review that fails, its place in the queue stays taken for this long.
FAILURE_PAUSE_S = 0.5
# A caller is told to try again after this long. Its review goes on.
WAIT_S = 5.0
# Kubernetes allows the same for clocks that differ.
_EXPIRY_LEEWAY_S = 60.0


class Reviewer(Protocol):
    async def review(self, token: str) -> Grant: ...
    async def signing_keys(self) -> bytes: ...
    async def close(self) -> None: ...


@dataclass(slots=True)
class _Trusted:
    grant: Grant
    reviewed_s: float


@dataclass(slots=True)
class _Queue:
    length: int = 0
    turn: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(MAX_QUEUE_REVIEWS_AT_ONCE)
    )


class ServiceAccounts:
    def __init__(self, reviewer: Reviewer, state_dir: Path, report_interval_s: float = 0.0) -> None:
        self._reviewer = reviewer
        # Only a call starts a review, so the last one can be older by the time between reports.
        self._trusted_s = TRUSTED_S + report_interval_s
        self._keys = SigningKeys(reviewer.signing_keys)
        self._trusted: dict[str, OrderedDict[bytes, _Trusted]] = {}
        """By namespace and the token's digest, the oldest first."""
        self._trusted_count = 0
        self._refused: OrderedDict[bytes, tuple[str, float]] = OrderedDict()
        self._verdicts: dict[bytes, asyncio.Future[Grant | HeliostatError]] = {}
        self._queues: dict[str | None, _Queue] = {}
        self._at_once = asyncio.Semaphore(MAX_REVIEWS_AT_ONCE)
        self._tasks: set[asyncio.Task[None]] = set()
        self.problem: str | None = None
        self._stored = TrustedTokens(state_dir)
        self._recall()

    async def grant_for(self, token: str, claimed: ServiceAccountToken) -> Grant:
        if HUB_AUDIENCE not in claimed.audiences:
            raise UnauthenticatedError(
                f"this service account token lacks the audience {HUB_AUDIENCE}"
            )
        if claimed.expiry_s + _EXPIRY_LEEWAY_S < time.time():
            raise UnauthenticatedError("this service account token has expired")
        digest = digest_of(token)
        trusted = self._trusted.get(claimed.namespace, OrderedDict()).get(digest)
        if trusted and (age_s := _now() - trusted.reviewed_s) < self._trusted_s:
            if age_s >= REVIEW_AGAIN_S and not self._refusal_of(digest):
                self._verdict(token, claimed.namespace, queue_name=claimed.namespace)
            return trusted.grant
        if refusal := self._refusal_of(digest):
            raise UnauthenticatedError(refusal)
        try:
            async with asyncio.timeout(WAIT_S):
                is_genuine = await self._keys.is_genuine(claimed)
                if is_genuine is False:
                    raise UnauthenticatedError("this service account token has a wrong signature")
                queue_name = claimed.namespace if is_genuine else None
                verdict = await asyncio.shield(self._verdict(token, claimed.namespace, queue_name))
        except TimeoutError:
            raise UnavailableError(
                self.problem or "the Kubernetes API has not checked this token yet; try again"
            ) from None
        if isinstance(verdict, HeliostatError):
            raise type(verdict)(str(verdict))
        return verdict

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._keys.close()
        await self._reviewer.close()
        await asyncio.to_thread(self._stored.close)

    def _recall(self) -> None:
        """If the report interval has changed, the shorter of the two spans of trust holds."""
        to_loop_s = _now() - time.time()
        aged = [(min(x.reviewed_s, x.until_s - self._trusted_s), x) for x in self._stored.load()]
        for reviewed_s, each in sorted(aged):
            grant = Grant(each.account, writes=frozenset([each.namespace]))
            self._trust(each.digest, each.namespace, _Trusted(grant, reviewed_s + to_loop_s))

    def _verdict(
        self, token: str, namespace: str, queue_name: str | None
    ) -> asyncio.Future[Grant | HeliostatError]:
        """Of the token's review, which is begun unless one is under way."""
        digest = digest_of(token)
        if verdict := self._verdicts.get(digest):
            return verdict
        verdict = asyncio.get_running_loop().create_future()
        queue = self._queues.setdefault(queue_name, _Queue())
        if queue.length >= MAX_QUEUE_LENGTH:
            verdict.set_result(UnavailableError("too many tokens wait to be checked; try again"))
            return verdict

        async def in_turn() -> None:
            try:
                async with queue.turn:
                    verdict.set_result(await self._review(token, namespace))
                    del self._verdicts[digest]
                    if isinstance(verdict.result(), HeliostatError):
                        await asyncio.sleep(FAILURE_PAUSE_S)
            finally:
                queue.length -= 1
                if not queue.length:
                    del self._queues[queue_name]

        queue.length += 1
        self._verdicts[digest] = verdict
        task = asyncio.create_task(in_turn())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return verdict

    async def _review(self, token: str, namespace: str) -> Grant | HeliostatError:
        try:
            async with self._at_once:
                grant = await self._reviewer.review(token)
        except UnauthenticatedError as error:
            self._note(None)
            self._refuse(digest_of(token), str(error))
            return error
        except Exception as error:
            self._note(str(error))
            return UnavailableError(str(error))
        self._note(None)
        digest, now_s = digest_of(token), time.time()
        # The stored namespace becomes a grant, so it must be the review's and not a mere claim.
        if grant.writes == frozenset([namespace]):
            until_s = now_s + self._trusted_s
            self._stored.add(TrustedToken(digest, namespace, grant.caller, now_s, until_s))
        self._trust(digest, namespace, _Trusted(grant, _now()))
        return grant

    def _note(self, problem: str | None) -> None:
        if problem and not self.problem:
            log.warning("token_reviews_fail", detail=problem)
        elif self.problem and not problem:
            log.info("token_reviews_work_again")
        self.problem = problem

    def _trust(self, digest: bytes, namespace: str, trusted: _Trusted) -> None:
        tokens = self._trusted.setdefault(namespace, OrderedDict())
        self._trusted_count += tokens.pop(digest, None) is None
        tokens[digest] = trusted
        if self._trusted_count > MAX_TRUSTED_TOKENS:
            self._make_room()

    def _make_room(self) -> None:
        """Forgets what has lapsed, or else a token of the namespace that has the most."""
        for namespace, tokens in list(self._trusted.items()):
            while tokens and next(iter(tokens.values())).reviewed_s + self._trusted_s <= _now():
                self._forget_oldest(namespace)
        if self._trusted_count > MAX_TRUSTED_TOKENS:
            self._forget_oldest(max(self._trusted, key=lambda each: len(self._trusted[each])))

    def _forget_oldest(self, namespace: str) -> None:
        digest, _ = self._trusted[namespace].popitem(last=False)
        self._stored.forget(digest)
        self._trusted_count -= 1
        if not self._trusted[namespace]:
            del self._trusted[namespace]

    def _refuse(self, digest: bytes, message: str) -> None:
        self._refused[digest] = message, _now() + REFUSED_S
        if len(self._refused) > MAX_REFUSED_TOKENS:
            self._refused.popitem(last=False)

    def _refusal_of(self, digest: bytes) -> str | None:
        message, until_s = self._refused.get(digest, (None, 0.0))
        return message if _now() < until_s else None


def _now() -> float:
    return asyncio.get_running_loop().time()
