"""A CSV file as spreadsheets and logs save it, with errors that name the line and the column."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import islice

from heliostat.config.parsing.document import shown
from heliostat.errors import InvalidInputError

# A title, or Excel's `sep=;`, may come before the header.
HEADER_WITHIN_LINES = 20

_DELIMITERS = ",;\t|"
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_MAYBE_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")


class CsvTable:
    def __init__(self, text: str, source: str, expected: Collection[str]) -> None:
        """The header is the first line that names one of the `expected` columns, in any case."""
        self.source = source
        self._text = text
        # The module's own limit on a cell is less than a long list of ids.
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        self.header_line, self.delimiter, self.header = self._find_header(expected)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not blank, with the line on which it begins."""
        lines = islice(self._lines(), self.header_line, None)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        line, width = self.header_line + 1, len(self.header)
        try:
            for row in reader:
                if any(cells := list(map(str.strip, row))):
                    if len(cells) < width or any(cells[width:]):
                        raise self._uneven(line, cells)
                    yield line, cells
                line = self.header_line + reader.line_num + 1
        except csv.Error as error:
            raise self.error(line, None, f"a quote is misplaced or not closed ({error})") from None

    def place(self, line: int, column: int | None) -> str:
        if column is None:
            return f"{self.source}, line {line}"
        name = self.header[column] if column < len(self.header) else ""
        return f"{self.source}, line {line}, column {shown(name) if name else column + 1}"

    def error(self, line: int, column: int | None, cause: str) -> InvalidInputError:
        return InvalidInputError(f"{self.place(line, column)}: {cause}")

    def _lines(self) -> Iterator[str]:
        return (found[0] for found in _LINE.finditer(self._text))

    def _find_header(self, expected: Collection[str]) -> tuple[int, str, list[str]]:
        first = 0
        for line, text in enumerate(islice(self._lines(), HEADER_WITHIN_LINES), 1):
            first = first or (line if text.strip() else 0)
            for delimiter in _DELIMITERS:
                row = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
                names = [cell.strip() for cell in row]
                if any(name.casefold() in expected for name in names):
                    while not names[-1]:
                        names.pop()
                    return line, delimiter, names
        if not self._text.strip():
            raise InvalidInputError(f"{self.source}: the file is empty")
        raise self.error(
            first or 1,
            None,
            f"there must be a header with the columns {' and '.join(expected)}, "
            "separated by commas, semicolons or tabs",
        )

    def _uneven(self, line: int, cells: list[str]) -> InvalidInputError:
        width = len(self.header)
        cause = f"the header has {width} columns and this row has {len(cells)}"
        if len(cells) > width:
            cause += f"; put quotes around a cell that holds {self.delimiter!r}"
        return self.error(line, min(len(cells), width), cause)


class DecimalMarks:
    """Allows `0,5` for `0.5`, and refuses a file in which `1,500` could mean either number."""

    def __init__(self, table: CsvTable) -> None:
        self._table = table
        self._first: dict[str, tuple[int, int, str]] = {}
        # Where cells are separated by semicolons, a point often separates thousands.
        self._certain = set() if table.delimiter == ";" else {"."}

    def note(self, line: int, column: int, number: str) -> None:
        mark = "," if "," in number else "." if "." in number else ""
        if mark and mark not in self._first:
            self._first[mark] = line, column, number
        if mark and mark not in self._certain and not _MAYBE_THOUSANDS.fullmatch(number):
            self._certain.add(mark)

    def check(self) -> None:
        if len(self._first) > 1:
            (earlier, _, other), (line, column, number) = self._first.values()
            raise self._table.error(
                line,
                column,
                f"{shown(number)} and {shown(other)} on line {earlier} have different decimal "
                "marks; use one mark, and no separator for thousands",
            )
        for mark in self._first.keys() - self._certain:
            line, column, number = self._first[mark]
            whole = number.replace(mark, "")
            cause = f"{number!r} could be a fraction or {whole}; write {number}0 or {whole}"
            raise self._table.error(line, column, cause)
