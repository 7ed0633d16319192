"""The policy's JSON Schema: the model's keys, bounds and defaults, with the manual's words.

Pydantic describes a value as it is after reading. An editor checks it as it is written, so this
adds what the reader also takes: numbers in quotes, keys left blank, and days and hours as text.
"""

import json
import re
from typing import Any

from heliostat.config.fields import MAX_NAME_CHARS
from heliostat.config.policy import PolicyFile
from heliostat.model.schedule import DAYS

Schema = dict[str, Any]

_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_QUOTED = {
    "integer": r"^\s*\+?\d+(_\d+)*(\.0+)?\s*$",
    "number": r"^\s*\+?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$",
}
_NAME = {"type": "string", "pattern": r"^[^\x00-\x1f\x7f]+$", "maxLength": MAX_NAME_CHARS}


def render(manual: str) -> str:
    """`manual` is the page whose table under "Policy" describes each key."""
    model = PolicyFile.model_json_schema()
    policy = _as_written(model, model["$defs"])
    meanings = _meanings(manual)
    if lacking := policy["properties"].keys() - meanings.keys():
        raise SystemExit(f"docs/configuration.md does not describe: {', '.join(sorted(lacking))}")
    for key, value in policy["properties"].items():
        value["description"] = meanings[key]
    _describe_spare(policy["properties"]["spare"]["items"])
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Heliostat policy"}
    return json.dumps(header | _or_blank(policy), indent=2) + "\n"


def _as_written(read: Schema, definitions: Schema) -> Schema:
    if "$ref" in read:
        read = definitions[read["$ref"].rpartition("/")[2]]
    if "anyOf" in read:
        # Every key may be blank, so None needs no case of its own.
        [value] = (each for each in read["anyOf"] if each.get("type") != "null")
        read = value | {key: each for key, each in read.items() if key != "anyOf"}
    schema = {
        _BOUNDS.get(key, key): value
        for key, value in read.items()
        if key not in ("$defs", "description", "title") and value is not None
    }
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = _as_written(schema[key], definitions)
    kind = schema["type"]
    if "properties" in schema:
        for key, value in read["properties"].items():
            written = _as_written(value, definitions)
            is_required = key in schema.get("required", ())
            schema["properties"][key] = written if is_required else _or_blank(written)
    elif kind == "object":
        schema["propertyNames"] = _NAME
    elif kind in _QUOTED:
        # Bounds do not apply to text, so the pattern is what keeps out a sign or a zero.
        not_zero = r"^(?=[^eE]*[1-9])" if "exclusiveMinimum" in schema else "^"
        schema |= {"type": [kind, "string"], "pattern": not_zero + _QUOTED[kind][1:]}
    elif kind == "boolean":
        # To an editor, which reads YAML 1.2, `yes` and `off` are text.
        words = _any_case("true|false|yes|no|on|off")
        schema |= {"type": [kind, "string"], "pattern": f"^({words})$"}
    return schema


def _or_blank(schema: Schema) -> Schema:
    kinds = schema["type"]
    blank = {"type": [*([kinds] if isinstance(kinds, str) else kinds), "null"]}
    return schema | blank | ({"enum": [*schema["enum"], None]} if "enum" in schema else {})


def _describe_spare(entry: Schema) -> None:
    """The manual shows these keys by an example, and the reader parses two of them from text."""
    endings = ("day", "sday", "nesday", "rsday", "day", "urday", "day")
    day = _any_case("|".join(f"{name}({end})?" for name, end in zip(DAYS, endings, strict=True)))
    days = {"type": "string", "pattern": rf"^(\s*({day})\s*(-\s*({day})\s*)?(,(?!$)|$))+$"}
    time = r"([01]?\d|2[0-3]):[0-5]\d"
    keys = entry["properties"]
    keys["days"] = days | {"type": ["string", "array", "null"], "items": days, "minItems": 1}
    keys["hours"] = {"type": ["string", "null"], "pattern": rf"^\s*{time}\s*-\s*({time}|24:00)\s*$"}
    keys["resources"]["minProperties"] = 1
    for key, meaning in {
        "resources": "What must be free on one node, such as {GPU: 1}",
        "count": "How many times that is kept free",
        "labels": "Labels that the node must have",
        "days": "Such as mon-fri or [sat, sun]. By default, every day",
        "hours": "Such as 08:00-18:00. 22:00-06:00 runs into the next day",
        "time_zone": "An IANA name, such as Europe/Berlin. Required with days or hours",
    }.items():
        keys[key]["description"] = meaning
    entry["if"] = {"properties": {"days": {"type": "null"}, "hours": {"type": "null"}}}
    entry["else"] = {"required": ["time_zone"], "properties": {"time_zone": {"type": "string"}}}


def _any_case(pattern: str) -> str:
    """A schema's patterns take no flags."""
    return re.sub("[a-z]", lambda letter: f"[{letter[0].upper()}{letter[0]}]", pattern)


def _meanings(manual: str) -> dict[str, str]:
    section = manual.partition("\n## Policy\n")[2].partition("\n## ")[0]
    meanings = {}
    for key, default, meaning in re.findall(r"^\| `(\w+)` \| (.*?) \| (.*) \|$", section, re.M):
        text = re.sub(r"\[(.*?)]\(.*?\)", r"\1", f"{meaning}. Default: {default}.")
        meanings[key] = text.replace("**", "").replace("`", "")
    return meanings
