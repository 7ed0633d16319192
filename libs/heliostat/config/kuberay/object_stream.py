"""The objects of a manifest one at a time, as in all that `kubectl get -A -o yaml` prints.

Only one object is in memory, and the limits on a YAML file hold for each one. An object that cannot
be read is given as its error, and reading goes on with the next.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import yaml

from heliostat.config.kuberay.kubectl_yaml import KubernetesLoader
from heliostat.config.kuberay.manifest import kubernetes_objects
from heliostat.config.parsing.document import Document, Key
from heliostat.config.parsing.yaml_limits import Gauge
from heliostat.config.parsing.yaml_reader import FastLoader, as_input_error
from heliostat.errors import InvalidInputError

MAX_LIST_BYTES = 64 * 2**20
MAX_OBJECTS = 5000
MAX_LIST_VALUES = 4_000_000

_MAX_REREAD_CHARS = 2**20
# Before `---` and its directives, and between JSON objects, which kubectl takes one after another.
_NEXT_DOCUMENT = re.compile(r"^(?:%.*\n){0,9}---(?=\s|\Z)|(?:(?<=\}\n)|(?<=\}\r\n))(?=\{)", re.M)
_SYNTAX_ERRORS = (yaml.scanner.ScannerError, yaml.parser.ParserError, yaml.reader.ReaderError)

Read = Document | InvalidInputError


def read_objects(text: str, source: str) -> Iterator[Read]:
    """Each document, and before a list each of its items. The list itself then has none."""
    values = 0
    for count, (found, size) in enumerate(_objects(text, source)):
        values += size
        if count > MAX_OBJECTS or values > MAX_LIST_VALUES:
            limit = f"{MAX_OBJECTS:,} objects or {MAX_LIST_VALUES:,} keys and values"
            raise InvalidInputError(
                f"{source} has more than the limit of {limit}; check one namespace at a time"
            )
        if isinstance(found, InvalidInputError) or found.data is not None:
            yield found


def _objects(text: str, source: str) -> Iterator[tuple[Read, int]]:
    starts = (match.start() for match in _NEXT_DOCUMENT.finditer(text))
    lines_before = 0
    for start, end in itertools.pairwise(itertools.chain([0], starts, [len(text)])):
        document, given = text[start:end], 0
        try:
            for each in _StreamingLoader(document, source, lines_before).objects():
                given += 1
                yield each
        except _SYNTAX_ERRORS as error:
            again = _read_again("\n" * lines_before + document, source, given, error, lines_before)
            yield from ((each, 0) for each in again)
        lines_before += document.count("\n")


def _read_again(
    text: str, source: str, given: int, error: yaml.YAMLError, lines_before: int
) -> list[Read]:
    """PyYAML's own parser is slow, but explains errors better and takes all of JSON's escapes."""
    if len(text) - lines_before <= _MAX_REREAD_CHARS:
        try:
            return [*kubernetes_objects(text, source)[given:]]
        except InvalidInputError as better:
            return [better]
    mark = getattr(error, "problem_mark", None)
    place = f", line {lines_before + mark.line + 1}" if mark else ""
    cause = getattr(error, "problem", None) or getattr(error, "reason", "")
    return [InvalidInputError(f"{source}{place}: {cause}; the rest of this list is not read")]


class _StreamingLoader(KubernetesLoader):
    """Builds values as its parent does, from the events of libyaml's much faster parser."""

    def __init__(self, text: str, source: str, lines_before: int) -> None:
        super().__init__("")
        self._source, self._lines_before = source, lines_before
        self._parser = FastLoader(text)
        self._depth = self._size = 0

    def check_event(self, *choices: Any) -> Any:
        return self._parser.check_event(*choices)

    def peek_event(self) -> Any:
        return self._parser.peek_event()

    def get_event(self) -> Any:
        event = self._next()
        self._gauge.take(event)
        return event

    def objects(self) -> Iterator[tuple[Read, int]]:
        """Each with its number of keys and values."""
        while not self.check_event(yaml.StreamEndEvent):
            if self.check_event(yaml.MappingStartEvent):
                yield from self._mapping()
            elif self.check_event(yaml.SequenceStartEvent):
                yield from self._items()
            elif isinstance(self._next(), yaml.ScalarEvent):
                yield Document(self._source, None, None), 1

    def _mapping(self) -> Iterator[tuple[Read, int]]:
        depth, start = self._depth, self._next().start_mark
        root = yaml.MappingNode(self.DEFAULT_MAPPING_TAG, [], start)
        found: Read
        try:
            while not self.check_event(yaml.MappingEndEvent):
                key = self._compose()
                if key.value == "items" and self.check_event(yaml.SequenceStartEvent):
                    yield from self._items("items")
                else:
                    root.value.append((key, self._compose()))
            self._next()
            found = Document(self._source, self.construct_document(root), root)
        except _SYNTAX_ERRORS:
            raise
        except yaml.MarkedYAMLError as error:
            found = self._skip_to(depth, error)
        yield found, self._take_size()

    def _items(self, *keys: Key) -> Iterator[tuple[Read, int]]:
        self._next()
        depth, index = self._depth, 0
        found: Read
        while not self.check_event(yaml.SequenceEndEvent):
            try:
                item = self._compose()
                data = self.construct_document(item)
                found = Document(self._source, data, _root_of(item, keys, index), (*keys, index))
            except _SYNTAX_ERRORS:
                raise
            except yaml.MarkedYAMLError as error:
                found = self._skip_to(depth, error)
            yield found, self._take_size()
            index += 1
        self._next()

    def _compose(self) -> Any:
        if self.check_event(yaml.AliasEvent) and self.peek_event().anchor not in self.anchors:
            mark = self._next().start_mark
            raise yaml.MarkedYAMLError(problem="found undefined alias", problem_mark=mark)
        return self.compose_node(None, 0)

    def _skip_to(self, depth: int, error: yaml.MarkedYAMLError) -> InvalidInputError:
        """Leave the object that has the error, and forget the half of it that was built."""
        while self._depth > depth:
            self._next()
        self._size += self._gauge.start_again()
        self._gauge, self.anchors = Gauge(), {}
        yaml.constructor.BaseConstructor.__init__(self)
        return as_input_error(error, self._source)

    def _take_size(self) -> int:
        size, self._size = self._size + self._gauge.start_again(), 0
        return size

    def _next(self) -> Any:
        event = self._parser.get_event()
        self._depth += isinstance(event, yaml.CollectionStartEvent)
        self._depth -= isinstance(event, yaml.CollectionEndEvent)
        if self._lines_before:
            mark = event.start_mark
            line = mark.line + self._lines_before
            event.start_mark = yaml.Mark("", mark.index, line, mark.column, None, 0)
        return event


def _root_of(item: yaml.Node, keys: tuple[Key, ...], index: int) -> yaml.Node:
    """Stands in for the whole document, so that the lines of this one item can be found."""
    root: yaml.Node = yaml.SequenceNode("", [item] * (index + 1))
    for key in keys:
        root = yaml.MappingNode("", [(yaml.ScalarNode("", key, item.start_mark), root)])
    return root
