"""The two forms of a report: JSON for programs, and tables in which users' text stays text."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message
from rich.console import Console, RenderableType
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from heliostat.words.remark import Remark
from heliostat.words.text import plain
from heliostat_cli.options import Output

MessageT = TypeVar("MessageT", bound=Message)

# Wide enough that a pipe gets each row on one line.
PIPED_WIDTH = 240
# Without -t, `kubectl exec` shows a pipe on a terminal whose width it does not pass on.
EXEC_WIDTH = 80
STYLES = {"bad": "red", "warning": "yellow", "good": "green", "info": "cyan", "strong": "bold"}


def as_data(message: Message) -> dict[str, Any]:
    """Proto3 JSON with the proto's field names and all defaults, but with counts as numbers."""
    data = json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    _count_in_numbers(data, message.DESCRIPTOR)  # type: ignore[arg-type]
    return data


def report(message: MessageT, output: Output, view: Callable[[MessageT], RenderableType]) -> None:
    if output is Output.JSON:
        print_json(as_data(message))
    else:
        console().print(view(message), crop=False)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def console(*, is_wide: bool = False) -> Console:
    """A report `is_wide` if it has too many columns to be squeezed into a width that is a guess."""
    terminal = Console(highlight=False, markup=False, emoji=False)
    if not (terminal.is_terminal or os.environ.get("COLUMNS", "").isdigit()):
        is_exec = "KUBERNETES_SERVICE_HOST" in os.environ
        terminal.width = EXEC_WIDTH if is_exec and not is_wide else PIPED_WIDTH
    return terminal


def line(*parts: str | tuple[str, str]) -> Text:
    """Each part is text, or a pair of text and a style."""
    return Text.assemble(
        *(
            (plain(part), "") if isinstance(part, str) else (plain(part[0]), part[1])
            for part in parts
        )
    )


def styled(remark: Remark) -> Text:
    return line((remark.lead, STYLES.get(remark.tone, "")), remark.rest)


def one_line(*parts: str | tuple[str, str]) -> Text:
    """A `line` that is clipped where it would wrap."""
    text = line(*parts)
    text.no_wrap, text.overflow = True, "ellipsis"
    return text


def unbroken(text: str) -> RenderableType:
    """A line that is left for the terminal to wrap, so that a command or a URL can be copied."""
    return Segments([Segment(plain(text)), Segment.line()])


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """A heading that begins with `>` has its column aligned to the right."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        justify = "right" if heading.startswith(">") else "left"
        grid.add_column(heading.removeprefix(">"), justify=justify, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        grid.add_row(*map(line, row))
    return grid


def _count_in_numbers(data: dict[str, Any], descriptor: Descriptor) -> None:
    for name, value in data.items():
        field = descriptor.fields_by_name[name]
        inner = field.message_type
        if field.type == FieldDescriptor.TYPE_INT64:
            data[name] = int(value)
        elif inner is not None and not inner.GetOptions().map_entry:
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, dict):
                    _count_in_numbers(each, inner)
