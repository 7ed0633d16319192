"""A table with one line for each row, for lists that are too long for Rich to measure quickly."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style

from heliostat.words.text import plain

GAP = 2
# A column of names is squeezed no further than this.
_LEAST_WIDTH = 10
_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"


@dataclass(frozen=True)
class Columns:
    """A heading that begins with `>` is that of figures, which are never cut.

    Nor is the first column, whose names people copy into commands: one that is too long for it
    gets a line to itself.
    """

    headings: Sequence[str]
    widths: Sequence[int]

    @classmethod
    def fitting(
        cls, headings: Sequence[str], rows: Sequence[Sequence[str]], room: int
    ) -> "Columns":
        widths = natural_widths(headings, rows)
        names = [i for i, each in enumerate(headings) if i and not each.startswith(">")]
        for _ in range(total_width(widths) - room):
            widest = max(names, key=widths.__getitem__, default=0)
            column = widest if widths[widest] > _LEAST_WIDTH else 0
            widths[column] = max(widths[column] - 1, min(widths[column], _LEAST_WIDTH))
        return cls(headings, widths)

    def heading(self) -> Iterator[Segment]:
        return self.row([each.removeprefix(">") for each in self.headings], Style(bold=True))

    def row(self, cells: Sequence[str], style: Style | None = None) -> Iterator[Segment]:
        texts = list(map(plain, cells))
        if cell_len(texts[0]) > self.widths[0]:
            yield from (Segment(texts[0], style), Segment.line())
            texts[0] = ""
        fitted = map(_fitted, texts, self.headings, self.widths)
        yield from (Segment((" " * GAP).join(fitted).rstrip(), style), Segment.line())


def natural_widths(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[int]:
    titles = [each.removeprefix(">") for each in headings]
    return [max(cell_len(plain(x)) for x in column) for column in zip(titles, *rows, strict=True)]


def total_width(widths: Sequence[int]) -> int:
    return sum(widths) + GAP * (len(widths) - 1)


def _fitted(text: str, heading: str, width: int) -> str:
    if heading.startswith(">"):
        return text.rjust(width)
    if cell_len(text) > width:
        return set_cell_size(text, width - 1) + _ELLIPSIS
    return set_cell_size(text, width)
