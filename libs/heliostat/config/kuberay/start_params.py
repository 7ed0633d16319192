"""`rayStartParams` as `ray start` gets them: the operator pastes each value into a shell line."""

import json
import shlex

from heliostat.config.fields import MAX_RESOURCES
from heliostat.config.parsing.document import Document, shown

_MAX_WORD_CHARS = 2**16
_RESOURCES_FORM = r"""write it as '"{\"name\": 1}"'"""


def whole_number(param: Document, text: str) -> int:
    try:
        return int(_shell_word(text))
    except ValueError:
        raise param.error(f"`ray start` takes a whole number here, not {shown(text)}") from None


def custom_resources(param: Document, text: str) -> dict[str, float]:
    try:
        resources = json.loads(_shell_word(text))
    except (ValueError, RecursionError):
        resources = None
    # Outside quotes, bash makes several words of braces with a comma in them.
    if not isinstance(resources, dict) or (text.startswith("{") and "," in text):
        raise param.error(
            f"must be a JSON object in quotes that the pod's shell takes off; {_RESOURCES_FORM}"
        )
    if len(resources) > MAX_RESOURCES:
        raise param.error(f"has {len(resources):,} entries; the limit is {MAX_RESOURCES}")
    for name, amount in resources.items():
        if not name or not name.isprintable():
            raise param.error(f"a name must be printable text on one line, not {shown(name)}")
        if isinstance(amount, bool) or not isinstance(amount, int | float):
            raise param.error(f"{name!r} must be a number, not {shown(amount)}")
    return resources


def _shell_word(text: str) -> str:
    # shlex takes quadratic time over one long word.
    if len(text) > _MAX_WORD_CHARS:
        raise ValueError
    (word,) = shlex.split(f"={text}")
    return word[1:]
