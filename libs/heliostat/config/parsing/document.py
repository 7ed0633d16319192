"""A YAML or JSON file, with errors that name the file, the line, the key and the cause."""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar, get_args

import pydantic
import yaml

from heliostat.config.parsing.yaml_reader import BoundedLoader, StrictLoader, read_yaml
from heliostat.errors import InvalidInputError
from heliostat.files import check_size, read_bytes, text_of

MAX_CONFIG_BYTES = 8 * 2**20

ModelT = TypeVar("ModelT", bound=pydantic.BaseModel)
Key = str | int


def read_text(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> str:
    return text_of(read_bytes(path, max_bytes), str(path))


def did_you_mean(word: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    names = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(str(word)[:200].casefold(), names, n=1, cutoff=cutoff)
    return f" (did you mean {names[close[0]]!r}?)" if close else ""


def shown(value: object) -> str:
    """A user's value, short enough for a message."""
    kind = {dict: "a mapping", list: "a list", type(None): "nothing"}.get(type(value))
    return kind or repr(value)[:60]


@dataclass(frozen=True, slots=True)
class Document:
    """A mapping in a file: the whole file, or the part under `keys`."""

    source: str
    data: Any
    root: yaml.Node | None
    keys: tuple[Key, ...] = ()

    @classmethod
    def parse(cls, text: str, source: str) -> Self:
        found = cls.parse_all(text, source, StrictLoader)
        if len(found) > 1:
            raise InvalidInputError(f"{source} holds {len(found)} documents; it must hold one")
        return found[0] if found else cls(source, None, None)

    @classmethod
    def parse_all(cls, text: str, source: str, dialect: type[BoundedLoader]) -> list[Self]:
        """The documents that are not empty."""
        check_size(len(text), source, MAX_CONFIG_BYTES)
        found = read_yaml(text, source, dialect)
        return [cls(source, data, root) for data, root in found if data is not None]

    def part(self, *keys: Key) -> Self:
        data = self.data
        for key in keys:
            if isinstance(data, list) and isinstance(key, int):
                data = data[key] if key < len(data) else None
            else:
                data = data.get(key) if isinstance(data, dict) else None
        return replace(self, data=data, keys=(*self.keys, *keys))

    def entries(self) -> list[Self]:
        """The parts of a list. Any other value has none."""
        return [self.part(n) for n in range(len(self.data))] if isinstance(self.data, list) else []

    def line(self, *keys: Key) -> int | None:
        return _line_of(self.root, (*self.keys, *keys))

    def field(self, *keys: Key) -> str:
        """For example `spec.workerGroupSpecs[0].minReplicas`."""
        steps = (f"[{key}]" if isinstance(key, int) else f".{key}" for key in (*self.keys, *keys))
        return "".join(steps).removeprefix(".")

    def place(self, *keys: Key) -> str:
        line, field = self.line(*keys), self.field(*keys)
        where = self.source if line is None else f"{self.source}, line {line}"
        return f"{where}: {field}" if field else where

    def error(self, cause: str, *keys: Key) -> "FieldError":
        return FieldError(self.part(*keys), cause)

    def validate(self, model: type[ModelT]) -> ModelT:
        try:
            return model.model_validate({} if self.data is None else self.data)
        except pydantic.ValidationError as failure:
            first, *others = failure.errors(include_url=False)
            keys = [key for key in first["loc"] if key != "[key]"]
            more = f" (and {len(others)} more)" if others else ""
            cause = _cause(first["type"], first["msg"], first["input"], keys, model)
            raise self.error(cause + more, *keys) from None


class FieldError(InvalidInputError):
    """Keeps its place apart from its cause, for a reader that goes on after it."""

    def __init__(self, at: Document, cause: str) -> None:
        super().__init__(f"{at.place()}: {cause}")
        self.at, self.cause = at, cause


def _line_of(node: yaml.Node | None, path: Sequence[Key]) -> int | None:
    """The line of the deepest key of `path` that the file has."""
    line = None
    for key in path:
        if (
            isinstance(node, yaml.SequenceNode)
            and isinstance(key, int)
            and 0 <= key < len(node.value)
        ):
            item: yaml.Node = node.value[key]
            line, node = item.start_mark.line + 1, item
            continue
        pairs = node.value if isinstance(node, yaml.MappingNode) else ()
        found = next((pair for pair in reversed(pairs) if pair[0].value == str(key)), None)
        if found is None:
            break
        line, node = found[0].start_mark.line + 1, found[1]
    return line


def _model_at(model: type[pydantic.BaseModel], keys: Sequence[Key]) -> type[pydantic.BaseModel]:
    """The model of the mapping at `keys`, which may lead through lists and mappings of models."""
    for key in keys:
        field = model.model_fields.get(str(key))
        kinds = [field.annotation] if field else []
        for kind in kinds:
            if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
                model = kind
                break
            kinds += get_args(kind)
    return model


def _cause(
    kind: str, message: str, value: object, keys: Sequence[Key], model: type[pydantic.BaseModel]
) -> str:
    if kind == "missing":
        return "this key is required"
    if kind == "extra_forbidden":
        return f"unknown key{did_you_mean(keys[-1], _model_at(model, keys[:-1]).model_fields)}"
    if kind in ("model_type", "dict_type"):
        return f"must be a mapping of keys to values, not {shown(value)}"
    if kind == "list_type":
        return f"must be a list, not {shown(value)}"
    if kind == "too_long" and isinstance(value, dict | list):
        return f"has {len(value):,} entries; the limit is {int(re.findall('[0-9]+', message)[0]):,}"
    if kind == "string_type":
        hint = "" if isinstance(value, dict | list | None) else "; put it in quotes"
        return f"must be text, not {shown(value)}{hint}"
    rule = message.removeprefix("Value error, ").replace("Input should", "must")
    # What follows a comma is pydantic's own detail, except in a list of quoted choices.
    rule = re.split(r",(?! ')", rule)[0]
    return f"{rule}, not {shown(value)}"
