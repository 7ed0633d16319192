"""Lets code without an event loop call a coroutine method, or iterate an async generator."""

import asyncio
import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

_P = ParamSpec("_P")
_ResultT = TypeVar("_ResultT")
_ClientT = TypeVar("_ClientT")


class _ClosedError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("the client is closed")


class Blocking(Generic[_ClientT]):
    """Keeps an async client on a thread of its own, so it also works beside a running loop."""

    def __init__(self, client: _ClientT, close: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._client = client
        self._close = close
        self._is_closed = False
        self._closing = threading.Lock()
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
        """In other threads, watches end and calls under way raise `RuntimeError`."""
        self._refuse_own_thread()
        with self._closing:
            if self._is_closed:
                return
            self._is_closed = True
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _shut_down(self) -> None:
        # A thread that waits for a task of a stopped loop would wait for ever.
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await self._close()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._loop.shutdown_asyncgens()

    def _refuse_own_thread(self) -> None:
        if threading.current_thread() is self._thread:
            raise RuntimeError("a callback cannot call the client that called it")

    def _run(self, begin: Callable[[], Coroutine[Any, Any, _ResultT]]) -> _ResultT:
        self._refuse_own_thread()
        with self._closing:
            if self._is_closed:
                raise _ClosedError
            future = asyncio.run_coroutine_threadsafe(begin(), self._loop)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise _ClosedError from None
        finally:
            # After Ctrl-C it would otherwise go on.
            future.cancel()


def blocking(
    method: Callable[Concatenate[_ClientT, _P], Coroutine[Any, Any, _ResultT]],
) -> Callable[Concatenate[Blocking[_ClientT], _P], _ResultT]:
    @functools.wraps(method)
    def call(self: Blocking[_ClientT], /, *args: _P.args, **kwargs: _P.kwargs) -> _ResultT:
        return self._run(lambda: method(self._client, *args, **kwargs))

    return call


def blocking_iterator(
    method: Callable[Concatenate[_ClientT, _P], AsyncIterator[_ResultT]],
) -> Callable[Concatenate[Blocking[_ClientT], _P], Generator[_ResultT, None, None]]:
    """Its items are never None. The loop closes an async generator that has been dropped."""

    @functools.wraps(method)
    def iterate(
        self: Blocking[_ClientT], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> Generator[_ResultT, None, None]:
        items = method(self._client, *args, **kwargs)

        async def following() -> _ResultT | None:
            return await anext(items, None)

        with contextlib.suppress(_ClosedError):
            while (item := self._run(following)) is not None:
                yield item

    return iterate
