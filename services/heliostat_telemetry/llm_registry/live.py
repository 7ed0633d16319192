"""Polls Ray's dashboard.

Its replies hold users' secrets, and a library's error may quote a reply. So no text of a reply or
of an exception goes into a message, and no exception is chained or left to be logged.
"""

import asyncio
import json
import ssl
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Self

import httpx2

from heliostat.errors import HeliostatError, LimitExceededError, TimedOutError, UnavailableError
from heliostat.observability import out_of_memory
from heliostat_telemetry.llm_registry.replies import GroupBundles, read_groups, read_survey
from heliostat_telemetry.llm_registry.store import Survey

MAX_REPLY_BYTES = 16 * 2**20
TIMEOUT_S = 30.0
# The dashboard also lists nothing when it cannot find Serve's controller for a moment.
EMPTY_POLLS_TO_BELIEVE = 3

_APPLICATIONS = "/api/serve/applications/"
_GROUPS = "/api/v0/placement_groups"
_GROUPS_QUERY = {
    "detail": "1",
    "limit": "10000",
    "filter_keys": "state",
    "filter_predicates": "!=",
    "filter_values": "REMOVED",
}
_HINTS = {
    401: "; give Ray's token in RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH",
    403: "; Ray's token was refused",
    404: "; is this the dashboard's address?",
    501: "; the head lacks ray[serve]",
}


class LiveSource:
    def __init__(self, address: str, find_token: Callable[[], str | None]) -> None:
        """The token is looked for at each call, since its file may be rotated."""
        self.address = address
        self._find_token = find_token
        self._empty_polls = 0
        self._http = httpx2.AsyncClient(
            base_url=address,
            # A compressed reply could unpack to any size.
            headers={"accept-encoding": "identity"},
            follow_redirects=False,
            trust_env=False,
            timeout=None,
            verify=ssl.create_default_context(),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def poll(self) -> tuple[Survey, list[str]]:
        """Returns the survey, and what is wrong with parts of it."""
        try:
            survey, problems = await self._survey()
        except HeliostatError as error:
            failure = error
        except Exception as error:
            out_of_memory.check()
            failure = UnavailableError(f"its reply cannot be read ({type(error).__name__})")
        else:
            self._empty_polls = 0 if survey.applications else self._empty_polls + 1
            doubted = 0 < self._empty_polls < EMPTY_POLLS_TO_BELIEVE
            return replace(survey, whole=survey.whole and not doubted), problems
        self._empty_polls = 0
        raise failure from None

    async def _survey(self) -> tuple[Survey, list[str]]:
        applications = await self._get(_APPLICATIONS, {})
        try:
            groups = await asyncio.to_thread(read_groups, await self._get(_GROUPS, _GROUPS_QUERY))
        except HeliostatError as error:
            groups = GroupBundles({}, str(error))
        return await asyncio.to_thread(read_survey, applications, groups)

    async def _get(self, path: str, query: Mapping[str, str]) -> object:
        try:
            async with asyncio.timeout(TIMEOUT_S):
                body = await self._download(path, query)
        except TimeoutError:
            raise TimedOutError(f"{path} did not answer in {TIMEOUT_S:g} s") from None
        except httpx2.ConnectError as error:
            # Nothing has been received yet, so this text is safe.
            raise UnavailableError(f"cannot connect: {error}") from None
        except httpx2.HTTPError as error:
            raise UnavailableError(f"{path} failed ({type(error).__name__})") from None
        try:
            return await asyncio.to_thread(json.loads, body)
        except (ValueError, RecursionError):
            raise UnavailableError(f"{path} did not answer in JSON") from None

    async def _download(self, path: str, query: Mapping[str, str]) -> bytearray:
        token = self._find_token()
        headers = {"authorization": f"Bearer {token}"} if token else {}
        body = bytearray()
        async with self._http.stream("GET", path, params=query, headers=headers) as reply:
            if (status := reply.status_code) != httpx2.codes.OK:
                hint = "; redirects are not followed" if reply.is_redirect else _HINTS.get(status)
                raise UnavailableError(f"{path} answered with status {status}{hint or ''}")
            async for chunk in reply.aiter_raw():
                body += chunk
                if len(body) > MAX_REPLY_BYTES:
                    limit = f"{MAX_REPLY_BYTES // 2**20} MiB"
                    raise LimitExceededError(f"{path} answered with over {limit}")
        return body
