"""Turns at something scarce, shared fairly between groups and again within each group.

A caller names its place in a tree, such as ("reports", namespace, cluster). At each level the next
turn goes to the branch that has had the least time. So a cluster that floods delays the others by
one turn, and a namespace gains nothing by inventing clusters.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from heliostat.errors import LimitExceededError

# A branch may hold as much as is still free, and so at most half. Each level below it may hold
# this many times less. However many of them are greedy, a newcomer then finds room.
_LESS_AT_EACH_LEVEL = 4
# A caller that comes back within this time is still charged for its last turns.
_REMEMBERED_S = 5.0


@dataclass(slots=True, eq=False)
class _Branch:
    used_s: float = 0.0
    """The time that it has had, on its parent's scale."""
    floor_s: float = 0.0
    """What its last served child had had. A new child starts there, so idleness earns nothing."""
    left_s: float = 0.0
    waiting: int = 0
    holding: int = 0
    children: dict[str, "_Branch"] = field(default_factory=dict)
    turns: deque[asyncio.Future[None]] = field(default_factory=deque)


class FairQueue:
    """All paths that begin alike must be of the same length."""

    def __init__(self, slots: int, most_waiting: int | None = None) -> None:
        self._slots = slots
        self._most_waiting = most_waiting
        self._root = _Branch()
        self._tidied_s = time.monotonic()

    @contextlib.asynccontextmanager
    async def turn(self, *path: str) -> AsyncIterator[None]:
        branches = self._join(path)
        granted = asyncio.get_running_loop().create_future()
        branches[-1].turns.append(granted)
        self._grant()
        began_s = None
        try:
            # Shielded, so that `granted` is done exactly when a slot has been taken.
            await asyncio.shield(granted)
            began_s = time.monotonic()
            yield
        finally:
            if not granted.done():
                branches[-1].turns.remove(granted)
            for branch in branches:
                branch.holding -= granted.done()
                branch.waiting -= not granted.done()
                branch.used_s += 0 if began_s is None else time.monotonic() - began_s
                branch.left_s = time.monotonic()
            self._grant()

    def _join(self, path: Sequence[str]) -> list[_Branch]:
        if (now_s := time.monotonic()) - self._tidied_s > _REMEMBERED_S:
            _forget_idle(self._root, self._tidied_s)
            self._tidied_s = now_s
        branches = [self._root]
        for depth, name in enumerate(path):
            parent = branches[-1]
            branch = parent.children.get(name) or _Branch()
            if self._most_waiting is not None and not _has_room(
                branch.waiting, depth, self._most_waiting - self._root.waiting
            ):
                raise LimitExceededError(
                    f"{name} has more than its share of the calls that wait; try again later"
                )
            branches.append(branch)
        for name, parent, branch in zip(path, branches, branches[1:], strict=False):
            parent.children[name] = branch
            if not branch.waiting:
                branch.used_s = max(branch.used_s, parent.floor_s)
        for branch in branches:
            branch.waiting += 1
        return branches

    def _grant(self) -> None:
        while self._root.holding < self._slots and (branches := self._next(self._root, 0)):
            for parent, branch in pairwise(branches):
                parent.floor_s = max(parent.floor_s, branch.used_s)
            for branch in branches:
                branch.waiting -= 1
                branch.holding += 1
            branches[-1].turns.popleft().set_result(None)

    def _next(self, branch: _Branch, depth: int) -> list[_Branch]:
        if branch.turns:
            return [branch]
        free = self._slots - self._root.holding
        ready = [x for x in branch.children.values() if x.waiting]
        for child in sorted(ready, key=lambda each: (each.holding, each.used_s)):
            if _has_room(child.holding, depth, free) and (rest := self._next(child, depth + 1)):
                return [branch, *rest]
        return []


def _forget_idle(parent: _Branch, before_s: float) -> None:
    for name, branch in list(parent.children.items()):
        if branch.waiting or branch.holding or branch.left_s >= before_s:
            _forget_idle(branch, before_s)
        else:
            del parent.children[name]


def _has_room(held: int, depth: int, free: int) -> bool:
    return bool(held * _LESS_AT_EACH_LEVEL**depth < free)
