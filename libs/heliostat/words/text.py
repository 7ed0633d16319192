"""Users' text on a terminal, in a spreadsheet and in a request."""

import re

# It begins with a letter, or is a UUID or a long id in hex that cannot be read as 1e5 would be.
_SURELY_TEXT = re.compile(r"([^\W\d_].*|(?=.*[a-df])[0-9a-f][0-9a-f-]{31,})?")
# Where the list separator is a semicolon, a cell also begins after each of those.
_AFTER_SEMICOLON = re.compile(r";(?=[\s\"]*[-=+@])")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_VALUE = re.compile(rf"true|false|{_MONTH}[-./ ]?\d[-./, \d]*", re.IGNORECASE)


def plain(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def as_spreadsheet_text(name: str) -> str:
    """A leading apostrophe keeps a cell from being read as a formula, a number or a date."""
    name = _AFTER_SEMICOLON.sub(";'", plain(name))
    return name if _SURELY_TEXT.fullmatch(name) and not _VALUE.fullmatch(name) else f"'{name}"


def sendable(text: str) -> str:
    """A command line can hold bytes that are not UTF-8."""
    return text.encode(errors="replace").decode()
