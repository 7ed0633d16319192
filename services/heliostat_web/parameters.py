"""Choices and page numbers in a URL."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from starlette.requests import Request

from heliostat.errors import InvalidInputError

ROWS_ON_A_PAGE = 100


def choice(request: Request, key: str, choices: Collection[str], usual: str = "") -> str:
    if (given := request.query_params.get(key)) and given not in choices:
        raise InvalidInputError(f"`{key}` is {given!r}; it must be one of {', '.join(choices)}")
    return given or usual


class Page(NamedTuple):
    rows: Sequence[Any]
    number: int
    pages: int
    total: int


def page_of(request: Request, rows: Sequence[Any]) -> Page:
    """A list that has shrunk since the link was made gives its last page."""
    given, pages = request.query_params.get("page", ""), math.ceil(len(rows) / ROWS_ON_A_PAGE)
    number = max(min(int(given[:9]) if given.isdecimal() else 1, pages), 1)
    start = (number - 1) * ROWS_ON_A_PAGE
    return Page(rows[start : start + ROWS_ON_A_PAGE], number, pages, len(rows))
