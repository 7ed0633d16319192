"""Counts the reports that the hub takes and refuses."""

import contextlib
from collections.abc import Iterator

from heliostat import errors

_REFUSALS = {
    "invalid": errors.InvalidInputError,
    "denied": errors.PermissionDeniedError,
    "over_limit": errors.LimitExceededError,
    "failed": Exception,
}


class ReportCounts:
    def __init__(self) -> None:
        # A counter that first appeared at 1 would show no `increase`.
        self.by_result = dict.fromkeys(("accepted", *_REFUSALS), 0)

    def count_denied(self) -> None:
        """For a report whose token was not accepted, and which so was never read."""
        self.by_result["denied"] += 1

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            result = next(name for name, kind in _REFUSALS.items() if isinstance(error, kind))
            self.by_result[result] += 1
            raise
        self.by_result["accepted"] += 1
