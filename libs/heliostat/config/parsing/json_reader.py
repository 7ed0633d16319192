"""A file that must be JSON, and may be too large for the YAML reader."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from heliostat.config.parsing.document import MAX_CONFIG_BYTES, read_text
from heliostat.config.parsing.yaml_reader import MAX_NUMBER_CHARS
from heliostat.errors import InvalidInputError

MAX_JSON_VALUES = 4_000_000

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def load_json(path: Path, max_bytes: int = MAX_CONFIG_BYTES, *, strict: bool = True) -> Any:
    """With `strict`, a key that is given twice is an error."""
    text = read_text(path, max_bytes)
    # Every value but the first follows one of these. Those inside text only err on the safe side.
    if sum(map(text.count, ",[{")) > MAX_JSON_VALUES:
        raise InvalidInputError(f"{path} has more than the limit of {MAX_JSON_VALUES:,} values")
    try:
        pairs = _without_repeats if strict else None
        data = json.loads(text, object_pairs_hook=pairs, parse_int=_integer)
        if _SURROGATE.search(text):
            # Python reads half of a pair without complaint, and protobuf then fails on it.
            json.dumps(data, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        half = ord(error.object[error.start])
        raise InvalidInputError(f"{path}: \\u{half:x} is only half of a character") from None
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 3]
        cause = f"not JSON: {error.msg}; found {found!r}" if text.strip() else "the file is empty"
        place = f"{path}, line {error.lineno}, column {error.colno}"
        raise InvalidInputError(f"{place}: {cause}") from None
    except RecursionError:
        raise InvalidInputError(f"{path}: nested too deeply") from None
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None
    return data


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
