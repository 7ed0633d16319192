"""The order of a list as it was at its first page, kept for the pages that follow.

Each report can move a cluster up or down, so a place in the present order would skip some clusters
and repeat others.
"""

import re
import secrets
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence

from heliostat.errors import InvalidInputError

# Of all lists together, at 8 bytes each. The one that was read longest ago is dropped first.
MAX_KEYS = 2_000_000
MAX_LISTS = 2000
_TOKEN = re.compile(r"([0-9a-f]{16})\.([0-9]{1,9})")


class Listings:
    def __init__(self) -> None:
        self._kept: dict[tuple[str, Hashable], Sequence[int]] = {}

    def page(
        self, token: str, size: int, query: Hashable, in_order: Callable[[], Iterable[int]]
    ) -> tuple[Sequence[int], str]:
        """The page's keys and the next token. A token is good only for the same `query`."""
        keys: Sequence[int]
        if not token:
            name, start, keys = secrets.token_hex(8), 0, array("q", in_order())
        elif (found := _TOKEN.fullmatch(token)) and (found[1], query) in self._kept:
            name, start, keys = found[1], int(found[2]), self._kept.pop((found[1], query))
        else:
            raise InvalidInputError(
                "page_token is not one that the hub returned for these filters, or it has "
                "expired; begin again without one"
            )
        if len(keys) > size or token:
            room = MAX_KEYS - len(keys) - sum(map(len, self._kept.values()))
            while self._kept and (room < 0 or len(self._kept) >= MAX_LISTS):
                room += len(self._kept.pop(next(iter(self._kept))))
            self._kept[name, query] = keys
        end = start + size
        return keys[start:end], f"{name}.{end}" if end < len(keys) else ""
