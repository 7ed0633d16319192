"""The order of a list as it was at its first page, kept for the pages that follow.

Each report can move a cluster up or down, so a place in the present order would skip some clusters
and repeat others. Those that are gone stay in their order, and are added as they are asked for.
"""

import re
import secrets
from array import array
from collections.abc import Hashable, Iterable

from heliostat.errors import InvalidInputError

# Of all lists together, at 8 bytes each. The one that was read longest ago is dropped first.
MAX_KEYS = 2_000_000
MAX_LISTS = 2000
_TOKEN = re.compile(r"([0-9a-f]{16})\.([0-9]{1,9})")


class Listing:
    def __init__(
        self, keys: Iterable[int], made_s: float, goes_on_below: tuple[float, int] | None
    ) -> None:
        self.name = secrets.token_hex(8)
        self.keys = array("q", keys)
        self.made_s = made_s
        self.goes_on_below = goes_on_below
        """A time and a key, below which are the clusters still to be added. None if none are."""


class Listings:
    """A token is good only for the same `query`."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, Hashable], Listing] = {}

    def find(self, token: str, query: Hashable) -> tuple[Listing, int]:
        """The list, and where in it the page starts."""
        found = _TOKEN.fullmatch(token)
        listing = self._kept.get((found[1], query)) if found else None
        if not found or not listing or int(found[2]) > len(listing.keys):
            raise InvalidInputError(
                "page_token is not one that the hub returned for these filters, or it has "
                "expired; begin again without one"
            )
        return listing, int(found[2])

    def next_token(self, listing: Listing, end: int, query: Hashable) -> str:
        """For a page that ends there. The list is kept if any page of it has a token."""
        has_more = end < len(listing.keys)
        if self._kept.pop((listing.name, query), None) or has_more:
            room = MAX_KEYS - sum(len(each.keys) for each in (listing, *self._kept.values()))
            while self._kept and (room < 0 or len(self._kept) >= MAX_LISTS):
                room += len(self._kept.pop(next(iter(self._kept))).keys)
            self._kept[listing.name, query] = listing
        return f"{listing.name}.{end}" if has_more else ""
