"""The provider's words on why a node does not come, which a report gives once.

The same words are in the plan's summary, in the reason why work waits and in a back-off. Each of
those must make sense by itself in the API, but on one screen they would crowd out all else.
"""

import re
from collections.abc import Iterable

from heliostat.api.instances.v1 import instances_pb2

# The scheduler ends nearly every message with what it could not do about it either.
_SCHEDULERS_END = re.compile(r"(?<=\.) (no new claims to deallocate|preemption: 0/\d+ nodes).*")


def shortened(detail: str) -> str:
    return _SCHEDULERS_END.sub("", detail)


def causes_of(backoffs: Iterable[instances_pb2.Backoff]) -> list[str]:
    """Each one's message, and the provider's words in it, which follow ours and a colon."""
    messages = [each.message for each in backoffs]
    return messages + [words for each in messages if (words := each.partition(": ")[2])]


def without(causes: Iterable[str], sentence: str) -> str:
    """The sentence, with no cause that another line gives. A cause follows a colon."""
    for cause in sorted(filter(None, causes), key=len, reverse=True):
        sentence = re.sub(rf": {re.escape(cause)}(?=$|[;,.] )", "", sentence)
    return sentence
