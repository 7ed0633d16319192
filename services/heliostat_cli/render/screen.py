"""Shares the lines of one screen among sections, and says what did not fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from heliostat_cli.render.reports import line

_Lines = list[list[Segment]]
_INDENT = 2


@dataclass(frozen=True)
class ScreenSection:
    rows: Sequence[Text] | Table
    """The most important first. Each row of a table must take one line."""
    noun: str = ""
    """What to call the rows that are cut. Without one, they are not mentioned."""
    heading: RenderableType | None = None
    row_lines: int = 3
    """A longer row is clipped."""
    gap: bool = True
    can_be_cut: bool = True


@dataclass(frozen=True)
class Screen:
    sections: Sequence[ScreenSection]
    height: int | None
    """None for no limit."""
    hint: str = ""
    """How to see what is cut."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        options = options.reset_height()
        parts = [_Part(each, self.height is not None, console, options) for each in self.sections]
        parts = [part for part in parts if part.total]

        def lines(gaps: bool) -> _Lines:
            shown = [each for part in parts for each in part.lines(gaps)]
            cuts = [
                f"{part.total - part.shown:,} of {part.total:,} {part.section.noun}"
                for part in parts
                if part.shown < part.total and part.section.noun
            ]
            note = line((f"Not shown: {', '.join(cuts)}. {self.hint}".rstrip(), "dim"))
            return shown + (console.render_lines(note, options, pad=False) if cuts else [])

        gaps = True
        if self.height is not None and not _share(parts, lambda: len(lines(True)), self.height):
            gaps = False
            _share(parts, lambda: len(lines(False)), self.height)
        for each in lines(gaps)[: self.height]:
            yield from each
            yield Segment.line()


def _share(parts: Sequence["_Part"], used: Callable[[], int], height: int) -> bool:
    """Give a row to each part in turn, so that none crowds out another. True if each has one."""
    growing = [part for part in parts if part.section.can_be_cut]
    if sum(part.total for part in parts) <= height:
        for part in growing:
            part.shown = part.total
        if used() <= height:
            return True
    for part in growing:
        part.shown = 0
    while growing:
        for part in list(growing):
            part.shown += 1
            if is_too_much := used() > height:
                part.shown -= 1
            if is_too_much or part.shown == part.total:
                growing.remove(part)
    return all(part.shown for part in parts)


class _Part:
    """A section at one width. Rows are laid out only once they may be shown."""

    def __init__(
        self, section: ScreenSection, clips: bool, console: Console, options: ConsoleOptions
    ) -> None:
        self.section, self._clips = section, clips
        self._console, self._options = console, options
        self._head: _Lines = [] if section.heading is None else self._render(section.heading)
        self._rows: list[_Lines] = []
        if isinstance(section.rows, Table):
            self.total = section.rows.row_count
            header, *rows = self._render(section.rows)
            self._head.append(header)
            self._rows = [[row] for row in rows]
        else:
            self.total = len(section.rows)
        self.shown = self.total

    def lines(self, gaps: bool) -> _Lines:
        if not self.shown:
            return []
        if not isinstance(rows := self.section.rows, Table):
            self._rows += map(self._wrapped, rows[len(self._rows) : self.shown])
        gap: _Lines = [[]] if gaps and self.section.gap else []
        shown = self._rows if self.shown == self.total else self._rows[: self.shown]
        return [*gap, *self._head, *(each for row in shown for each in row)]

    def _wrapped(self, text: Text) -> _Lines:
        width = max(self._options.max_width - _INDENT, 4)
        if text.cell_len <= self._options.max_width:
            return self._render(text)
        pieces = list(text.wrap(self._console, width, overflow="fold"))
        if self._clips and pieces[self.section.row_lines :]:
            pieces = pieces[: self.section.row_lines]
            pieces[-1].truncate(width - 3, overflow="crop")
            pieces[-1].append("...")
        for piece in pieces[1:]:
            piece.pad_left(_INDENT)
        return [each for piece in pieces for each in self._render(piece)]

    def _render(self, what: RenderableType) -> _Lines:
        return self._console.render_lines(what, self._options, pad=False)
