"""How large and how deep YAML is with its aliases written out, known before anything is built.

A few lines of aliases or merge keys can stand for billions of values. Each anchor's extent is
noted as it closes, so an alias is counted in one step, whatever it stands for.
"""

from dataclasses import dataclass

import yaml

MAX_DEPTH = 100
MAX_VALUES = 200_000
MAX_CHARS = 8 * 2**20
MAX_DOCUMENTS = 1000
TOO_DEEP = f"nested too deeply; the limit is {MAX_DEPTH} levels"


class ExtentError(yaml.MarkedYAMLError):
    def __init__(self, problem: str, event: yaml.Event) -> None:
        super().__init__(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


@dataclass(slots=True)
class _Extent:
    values: int
    chars: int
    depth: int


class Gauge:
    """Takes the events of one file in order, and raises at the first that passes a limit."""

    def __init__(self) -> None:
        self._values = self._chars = self._documents = 0
        self._anchors: dict[str | None, _Extent] = {}
        self._open: list[tuple[str | None, _Extent]] = []
        """For each open collection: its anchor, the totals before it, and its depth so far."""

    def take(self, event: yaml.Event) -> None:
        if isinstance(event, yaml.ScalarEvent):
            self._anchors[event.anchor] = extent = _Extent(1, len(event.value), 0)
            self._add(extent, event)
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in self._open):
                raise ExtentError("this alias is inside its own anchor, so it has no end", event)
            # The composer reports one that is undefined.
            self._add(self._anchors.get(event.anchor, _Extent(1, 0, 0)), event)
        elif isinstance(event, yaml.CollectionStartEvent):
            self._open.append((event.anchor, _Extent(self._values, self._chars, 1)))
            self._add(_Extent(1, 0, 0), event)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = self._open.pop()
            whole = _Extent(self._values - start.values, self._chars - start.chars, start.depth)
            self._anchors[anchor] = whole
            self._add(_Extent(0, 0, whole.depth), event)
        elif isinstance(event, yaml.DocumentStartEvent):
            self._documents += 1
            if self._documents > MAX_DOCUMENTS:
                raise ExtentError(f"more than the limit of {MAX_DOCUMENTS:,} documents", event)

    def start_again(self) -> int:
        """Count what follows as a file of its own. Returns the number of values so far."""
        values, self._values, self._chars = self._values, 0, 0
        return values

    def _add(self, extent: _Extent, event: yaml.Event) -> None:
        self._values += extent.values
        self._chars += extent.chars
        if self._open:
            parent = self._open[-1][1]
            parent.depth = max(parent.depth, extent.depth + 1)
        if len(self._open) + extent.depth > MAX_DEPTH:
            raise ExtentError(TOO_DEEP, event)
        if self._values > MAX_VALUES:
            raise self._too_many(f"{MAX_VALUES:,} keys and values", event)
        if self._chars > MAX_CHARS:
            raise self._too_many(f"{MAX_CHARS:,} characters", event)

    def _too_many(self, limit: str, event: yaml.Event) -> ExtentError:
        how = ", with its aliases written out" if isinstance(event, yaml.AliasEvent) else ""
        return ExtentError(f"by here the file has more than the limit of {limit}{how}", event)
