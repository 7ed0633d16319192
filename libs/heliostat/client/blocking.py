"""Lets code without an event loop call a coroutine method."""

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

_P = ParamSpec("_P")
_ResultT = TypeVar("_ResultT")
_ClientT = TypeVar("_ClientT")


class Blocking(Generic[_ClientT]):
    """Keeps an async client on a thread of its own, so it also works beside a running loop."""

    def __init__(self, client: _ClientT, close: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._client = client
        self._close = close
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="heliostat", daemon=True
        )
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._loop.is_closed():
            self._run(self._close())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _run(self, call: Coroutine[Any, Any, _ResultT]) -> _ResultT:
        if self._loop.is_closed():
            call.close()
            raise RuntimeError("the client is closed")
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        try:
            return future.result()
        finally:
            # After Ctrl-C it would otherwise go on.
            future.cancel()


def blocking(
    method: Callable[Concatenate[_ClientT, _P], Coroutine[Any, Any, _ResultT]],
) -> Callable[Concatenate[Blocking[_ClientT], _P], _ResultT]:
    @functools.wraps(method)
    def call(self: Blocking[_ClientT], /, *args: _P.args, **kwargs: _P.kwargs) -> _ResultT:
        return self._run(method(self._client, *args, **kwargs))

    return call
