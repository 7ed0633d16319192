"""A hub's default policy: what it may hold."""

from heliostat.config.parsing.document import Document
from heliostat.config.policy import PolicyFile
from heliostat.files import check_size

MAX_DEFAULTS_BYTES = 64 * 2**10
SHARED_KEYS = ("optimize_for", "rates")


def check_defaults(text: str, source: str) -> Document:
    """For the hub, which refuses a whole file for any fault in it."""
    check_size(len(text.encode()), source, MAX_DEFAULTS_BYTES)
    document = Document.parse(text, source)
    for key in document.data if isinstance(document.data, dict) else ():
        if key in PolicyFile.model_fields and key not in SHARED_KEYS:
            raise document.error(
                "a hub shares only `rates` and `optimize_for`, so that no edit here can end or "
                "block work in every cluster at once; put this key in a cluster's own policy",
                key,
            )
    document.validate(PolicyFile).rates.rates(document.part("rates"))
    return document
