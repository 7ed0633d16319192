"""Reads a hub's default policy: strictly on the hub, and again on each cluster that gets it.

A cluster's own policy comes first, key by key. Its rate for an accelerator wins for every model
that it covers, so an own `A100` beats the hub's `A100-80G`.

No default may end work, so a busy node is closed only if the cluster's own policy would close it
too. A cheaper node must be cheaper both with and without the hub's rates. While those rates price
any worker, no busy node is closed to make room under `max_price_per_hour`. To have running work
moved by the company's rates, a cluster needs them in its own policy.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from heliostat.config.parsing.document import Document, did_you_mean, shown
from heliostat.config.policy import PolicyFile
from heliostat.config.rates import RatesEntry
from heliostat.errors import InvalidInputError
from heliostat.files import check_size
from heliostat.model.spec import HubDefaults

MAX_DEFAULTS_BYTES = 64 * 2**10
SHARED_KEYS = ("optimize_for", "rates")

_MAX_NAMED = 10


def check_defaults(text: str, source: str) -> None:
    """For the hub, which refuses a whole file for any fault in it."""
    document = _parse(text, source)
    for key in document.data if isinstance(document.data, dict) else ():
        if key not in SHARED_KEYS:
            hint = did_you_mean(str(key), SHARED_KEYS) or "; put this key in a cluster's own policy"
            raise document.error(
                "a hub shares only `rates` and `optimize_for`, so that no edit here can end "
                f"work in every cluster at once{hint}",
                key,
            )
    # A failed export leaves such a file, which would change every cluster's prices in silence.
    if _defaults(document, "") is None and document.data not in ({}, {"rates": {}}):
        raise InvalidInputError(f"{source} holds no setting; to have no defaults, write {{}} in it")


def read_defaults(text: str, hub_address: str) -> tuple[HubDefaults | None, str | None]:
    """For a cluster, whose hub may be of another version. Returns a warning too, if there is one.

    A key that is not shared, or not known, is left out. A bad value raises.
    """
    document = _parse(text, f"the default policy of the hub at {hub_address}")
    known, ignored = _only(document.data, SHARED_KEYS)
    if isinstance(known, dict) and "rates" in known:
        known["rates"], in_rates = _only(known["rates"], RatesEntry.model_fields)
        ignored += (f"rates.{key}" for key in in_rates)
    defaults = _defaults(replace(document, data=known), hub_address)
    if not ignored:
        return defaults, None
    more = len(ignored[_MAX_NAMED:])
    names = ", ".join(map(shown, ignored[:_MAX_NAMED])) + (f" and {more:,} more" if more else "")
    return defaults, (
        f"{document.source} has keys that are not applied: {names}. This Heliostat takes only "
        "`optimize_for`, and the `rates` that it knows, from a hub"
    )


def _parse(text: str, source: str) -> Document:
    check_size(len(text.encode()), source, MAX_DEFAULTS_BYTES)
    return Document.parse(text, source)


def _only(data: Any, keys: Collection[str]) -> tuple[Any, list[object]]:
    """A mapping with only these keys, and the others."""
    if not isinstance(data, dict):
        return data, []
    return {k: x for k, x in data.items() if k in keys}, [k for k in data if k not in keys]


def _defaults(document: Document, hub_address: str) -> HubDefaults | None:
    file = document.validate(PolicyFile)
    optimize_for = file.model_dump(include={"optimize_for"})["optimize_for"]
    defaults = HubDefaults(hub_address, optimize_for, file.rates.rates(document.part("rates")))
    return None if defaults == HubDefaults(hub_address) else defaults
