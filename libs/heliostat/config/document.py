"""A YAML or JSON file, with errors that name the file, the line, the key and the cause."""

import codecs
import difflib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar, get_args

import pydantic
import yaml

from heliostat.errors import InvalidInputError

MAX_CONFIG_BYTES = 8 * 2**20

ModelT = TypeVar("ModelT", bound=pydantic.BaseModel)
Key = str | int

# UTF-32's marks begin with UTF-16's, so they come first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error
    return decode(raw, str(path), max_bytes)


def decode(raw: bytes, source: str, max_bytes: int = MAX_CONFIG_BYTES) -> str:
    """Read UTF-8, or UTF-16 or UTF-32 with a byte order mark."""
    if len(raw) > max_bytes:
        raise InvalidInputError(f"{source} is larger than the limit of {max_bytes // 2**20} MiB")
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InvalidInputError(
            f"{source}, line {line}: not UTF-8; save the file as UTF-8"
        ) from error
    if "\0" in text:
        raise InvalidInputError(f"{source} holds NUL bytes; save it as UTF-8 text")
    return text


def did_you_mean(word: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    close = difflib.get_close_matches(str(word), list(known), n=1, cutoff=cutoff)
    return f" (did you mean {close[0]!r}?)" if close else ""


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
        found = cls.parse_all(text, source, _Loader)
        if len(found) > 1:
            raise InvalidInputError(f"{source} holds {len(found)} documents; it must hold one")
        return found[0] if found else cls(source, None, None)

    @classmethod
    def parse_all(cls, text: str, source: str, dialect: type[yaml.SafeLoader]) -> list[Self]:
        """The documents that are not empty."""
        if len(text) > MAX_CONFIG_BYTES:
            raise InvalidInputError(f"{source} is larger than {MAX_CONFIG_BYTES // 2**20} MiB")
        try:
            found = list(_documents(text, dialect))
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
            hint = _syntax_hint(text, mark.line) if mark else ""
            raise InvalidInputError(f"{source}{place}: {_unquoted(error.problem)}{hint}") from error
        except (yaml.YAMLError, ValueError) as error:
            raise InvalidInputError(f"{source}: {' '.join(str(error).split())}") from error
        except RecursionError as error:
            raise InvalidInputError(f"{source}: nested too deeply") from error
        except (LookupError, AttributeError) as error:
            # PyYAML does not check that a value suits its tag, as in `!!bool maybe`.
            raise InvalidInputError(f"{source}: a value does not suit its !! tag") from error
        return [cls(source, data, root) for data, root in found if data is not None]

    def part(self, *keys: Key) -> Self:
        data = self.data
        for key in keys:
            if isinstance(data, list) and isinstance(key, int):
                data = data[key] if key < len(data) else None
            else:
                data = data.get(key) if isinstance(data, dict) else None
        return replace(self, data=data, keys=(*self.keys, *keys))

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


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: dict[Any, yaml.Node]) -> yaml.MappingNode:
        """PyYAML would let the later of two equal keys win in silence."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key {key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def _documents(text: str, dialect: type[yaml.SafeLoader]) -> Iterable[tuple[Any, yaml.Node | None]]:
    if text.lstrip().startswith(("{", "[")) and _is_json(text):
        # JSON is YAML, except that it may be indented with tabs. None can be inside a string.
        text = text.replace("\t", " ")
    loader = dialect(text)
    while loader.check_node():
        root = loader.get_node()
        if root is not None:
            yield loader.construct_document(root), root


def _unquoted(problem: str | None) -> str | None:
    """PyYAML quotes what follows a * or a !, which may be a secret that lacks its quotes."""
    for start, cause in (
        (
            "found undefined alias",
            "found an undefined alias; put text that begins with * in quotes",
        ),
        (
            ("could not determine a constructor", "found undefined tag handle"),
            "found an unknown tag; put text that begins with ! in quotes",
        ),
    ):
        if problem and problem.startswith(start):
            return cause
    return problem


def _syntax_hint(text: str, line: int) -> str:
    """Name the usual causes that YAML's own message hides. It may notice them a line late."""
    so_far = text.split("\n")[: line + 1]
    near = so_far[-2:]
    if any("\xa0" in each for each in near):
        return "; there is a no-break space here or just above, so type a plain one"
    if any(each.startswith("```") for each in near):
        return "; remove the ``` lines around the text"
    if near and near[-1].lstrip(" ").startswith("\t"):
        return "; indent with spaces, not tabs"
    if any(each.lstrip().startswith("//") for each in so_far):
        return "; JSON has no comments, and YAML's begin with #"
    return ""


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _line_of(node: yaml.Node | None, path: Sequence[Key]) -> int | None:
    """The line of the deepest key of `path` that the file has."""
    line = None
    for key in path:
        if isinstance(node, yaml.SequenceNode) and isinstance(key, int) and key < len(node.value):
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
    if kind == "string_type":
        hint = "" if isinstance(value, dict | list | None) else "; put it in quotes"
        return f"must be text, not {shown(value)}{hint}"
    rule = message.removeprefix("Value error, ").replace("Input should", "must").partition(",")[0]
    return f"{rule}, not {shown(value)}"
