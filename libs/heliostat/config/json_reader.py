"""A file that must be JSON, and may be too large for the YAML reader."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from heliostat.config.document import MAX_CONFIG_BYTES, read_text
from heliostat.config.yaml_reader import MAX_NUMBER_CHARS
from heliostat.errors import InvalidInputError

MAX_JSON_VALUES = 4_000_000


def load_json(path: Path, max_bytes: int = MAX_CONFIG_BYTES, *, strict: bool = True) -> Any:
    """With `strict`, a key that is given twice is an error."""
    text = read_text(path, max_bytes)
    # Every value but the first follows one of these. Those inside text only err on the safe side.
    if sum(map(text.count, ",[{")) > MAX_JSON_VALUES:
        raise InvalidInputError(f"{path} has more than the limit of {MAX_JSON_VALUES:,} values")
    try:
        pairs = _without_repeats if strict else None
        return json.loads(text, object_pairs_hook=pairs, parse_int=_integer)
    except json.JSONDecodeError as error:
        cause = "the file is empty" if not text.strip() else f"not JSON: {error.msg}"
        raise InvalidInputError(
            f"{path}, line {error.lineno}, column {error.colno}: {cause}"
        ) from None
    except RecursionError:
        raise InvalidInputError(f"{path}: nested too deeply") from None
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None


def _integer(digits: str) -> int:
    if len(digits) > MAX_NUMBER_CHARS:
        raise InvalidInputError(
            f"the number {digits[:20]}... has more than the limit of {MAX_NUMBER_CHARS} characters"
        )
    return int(digits)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data = dict(pairs)
    if len(data) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidInputError(f"the key {key!r} is given twice in one object")
    return data
