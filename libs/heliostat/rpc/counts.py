"""The rule that all limits on the entries of a request share."""

from heliostat.errors import LimitExceededError


def check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise LimitExceededError(f"there are {count:,} {what}, and the limit is {most:,}")
