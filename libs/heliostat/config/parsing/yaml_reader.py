"""YAML or JSON as plain values and their nodes, within limits. Every error has its place."""

from collections.abc import Iterator
from typing import Any

import yaml

from heliostat.config.parsing.yaml_limits import MAX_DEPTH, TOO_DEEP, ExtentError, Gauge
from heliostat.errors import InvalidInputError

MAX_NUMBER_CHARS = 100

_TAG = "tag:yaml.org,2002:"
_SHORT_CHARS = 2**16

FastLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class BoundedLoader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._gauge = Gauge()

    def get_event(self) -> Any:
        event = super().get_event()  # type: ignore[no-untyped-call]
        self._gauge.take(event)
        return event

    def scan_to_next_token(self) -> None:
        """YAML allows tabs outside of indented blocks, where JSON has them. PyYAML does not."""
        super().scan_to_next_token()
        while self.peek() == "\t" and (self.flow_level or self.indent < 0):
            self.forward()
            super().scan_to_next_token()

    def fetch_flow_collection_start(self, token: Any) -> None:
        """The scanner runs far ahead of the events, and takes quadratic time over brackets."""
        if self.flow_level >= MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=TOO_DEEP, problem_mark=self.get_mark())
        super().fetch_flow_collection_start(token)

    def compose_scalar_node(self, anchor: dict[Any, yaml.Node]) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        if node.tag in (_TAG + "int", _TAG + "float") and len(node.value) > MAX_NUMBER_CHARS:
            problem = f"a number has at most {MAX_NUMBER_CHARS} characters; put text in quotes"
            raise _error(problem, node)
        if not node.value.isascii():
            try:
                # JSON escapes a character beyond U+FFFF as two halves, which PyYAML leaves apart.
                node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            except UnicodeDecodeError:
                raise _error("a \\u escape gives only half of a character", node) from None
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):
            # PyYAML does not check that a value suits its tag, as in `!!bool maybe` or 2026-13-01.
            kind = node.tag.removeprefix(_TAG)
            problem = f"this value does not suit its !! tag or form, {kind}; put text in quotes"
            raise _error(problem, node) from None


class StrictLoader(BoundedLoader):
    def compose_mapping_node(self, anchor: dict[Any, yaml.Node]) -> yaml.MappingNode:
        """PyYAML would let the later of two equal keys win in silence."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise _error(f"the key {key.value[:60]!r} is given twice", key)
                seen.add(key.value)
        return node


def read_yaml(text: str, source: str, dialect: type[BoundedLoader]) -> list[tuple[Any, yaml.Node]]:
    """Each document's value and its root node."""
    try:
        return list(_documents(text, dialect))
    except yaml.MarkedYAMLError as error:
        is_syntax = isinstance(error, yaml.scanner.ScannerError | yaml.parser.ParserError)
        # An editor shows it as a space, so the line and column alone would not reveal it.
        hint = "; the file has a no-break space (U+00A0)" if is_syntax and "\xa0" in text else ""
        raise as_input_error(error, source, hint) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InvalidInputError(
            f"{source}, line {line}: the character U+{error.character:04X} is not allowed; "
            "remove it"
        ) from error
    except (ValueError, OverflowError) as error:
        raise InvalidInputError(f"{source}: an escape or a directive is out of range") from error
    except RecursionError as error:
        raise InvalidInputError(f"{source}: nested too deeply") from error


def as_input_error(error: yaml.MarkedYAMLError, source: str, hint: str = "") -> InvalidInputError:
    mark = error.problem_mark or error.context_mark
    place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
    return InvalidInputError(f"{source}{place}: {_cause(error)}{hint}")


def _documents(text: str, dialect: type[BoundedLoader]) -> Iterator[tuple[Any, yaml.Node]]:
    if len(text) > _SHORT_CHARS:
        _refuse_early(text)
    loader = dialect(text)
    while loader.check_node():
        if (root := loader.get_node()) is not None:
            yield loader.construct_document(root), root


def _refuse_early(text: str) -> None:
    """libyaml reaches a limit many times sooner than the loader, and keeps nothing on the way."""
    gauge = Gauge()
    try:
        for event in yaml.parse(text, FastLoader):
            gauge.take(event)
    except ExtentError:
        raise
    except (yaml.YAMLError, ValueError):
        # The loader has the last word on syntax.
        return


def _error(problem: str, node: yaml.Node) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _cause(error: yaml.MarkedYAMLError) -> str:
    """PyYAML quotes what follows a * or a !, which may be a secret that lacks its quotes."""
    problem = error.problem or ""
    if problem.startswith("found undefined alias"):
        return "found an undefined alias; put text that begins with * in quotes"
    if problem.startswith(("could not determine a constructor", "found undefined tag handle")):
        return "found an unknown tag; put text that begins with ! in quotes"
    if problem == "second occurrence":
        return "an anchor of this name is already defined; give it another"
    return problem
