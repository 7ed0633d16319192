"""The `--readers` file: named tokens, each of which may read some namespaces.

An error gives a line and never quotes the file, since a slip can put a token anywhere in it.
"""

import asyncio
import hashlib
from collections.abc import Collection
from pathlib import Path

import structlog
import yaml

from heliostat.config.fields import MAX_NAME_CHARS
from heliostat.config.followed_files import FollowedFiles
from heliostat.config.parsing.document import Document
from heliostat.errors import InvalidInputError, UnavailableError
from heliostat.files import check_size
from heliostat.rpc.auth import clean_token
from heliostat_telemetry.hub.grant import Grant

log = structlog.get_logger()

MAX_READERS_BYTES = 2**20


def digest_of(token: str) -> bytes:
    """Tokens are looked up by this, so that the time that it takes reveals nothing of them."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


class Readers:
    """Follows the file. While it is broken, none of its readers is let in.

    Keeping the last good content would let a slip in an edit undo the revocation that it made.
    """

    def __init__(self, path: Path, own_tokens: Collection[str]) -> None:
        """`own_tokens` are those that read everything, which a reader must not be given."""
        self._source, self._own_tokens = str(path), own_tokens
        self._file = FollowedFiles([path])
        self._grants = parse_readers(self._file.first_texts[0], self._source, own_tokens)
        self.problem: str | None = None

    def grant_for(self, token: str) -> Grant | None:
        grant = self._grants.get(digest_of(token))
        if grant and self.problem:
            raise UnavailableError(
                "the hub cannot use its readers file, and lets none of them in until it is fixed; "
                "its log has the cause"
            )
        return grant

    async def run(self) -> None:
        async for change in self._file.changes():
            try:
                if isinstance(change, InvalidInputError):
                    raise change
                self._grants = await asyncio.to_thread(
                    parse_readers, change[0], self._source, self._own_tokens
                )
            except InvalidInputError as error:
                self.problem = f"no reader of --readers is let in until this is fixed: {error}"
                log.warning("readers_refused", detail=self.problem)
            else:
                self.problem = None
                log.info("readers_changed", readers=len(self._grants))


def parse_readers(text: str, source: str, own_tokens: Collection[str] = ()) -> dict[bytes, Grant]:
    """The grants by the digests of their tokens."""
    document = _document(text, source)
    if document.data is None:
        return {}
    _check_keys(document, ("readers",))
    readers = document.part("readers")
    if not isinstance(readers.data, list | None):
        raise readers.error("must be a list, with a name, a token and namespaces in each entry")
    grants: dict[bytes, Grant] = {}
    for entry in readers.entries():
        _check_keys(entry, ("name", "token", "namespaces"))
        name, token = _name(entry.part("name")), _token(entry.part("token"))
        if token in own_tokens:
            raise entry.error("is the hub's full or read-only token; give another", "token")
        if digest_of(token) in grants:
            raise entry.error("an earlier reader has the same token; give another", "token")
        grants[digest_of(token)] = Grant(
            f"the reader {name!r}", reads=_namespaces(entry.part("namespaces"))
        )
    return grants


def _document(text: str, source: str) -> Document:
    check_size(len(text), source, MAX_READERS_BYTES)
    try:
        return Document.parse(text, source)
    except InvalidInputError as error:
        if not isinstance(cause := error.__cause__, yaml.MarkedYAMLError):
            raise
        mark = cause.problem_mark or cause.context_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise InvalidInputError(
            f"{source}{place}: not valid YAML; look for wrong indentation, a tab or a no-break "
            "space, a key that is given twice, or a token with punctuation that is not in quotes"
        ) from None


def _check_keys(part: Document, keys: tuple[str, ...]) -> None:
    wanted = ", ".join(f"`{key}`" for key in keys)
    if not isinstance(part.data, dict):
        raise part.error(f"must be a mapping with {wanted}")
    for key in part.data:
        if key not in keys:
            line = part.line(str(key))
            place = f"{part.source}, line {line}" if line else part.source
            raise InvalidInputError(f"{place}: unknown key; only {wanted} can be here")
    for key in keys:
        if key not in part.data:
            raise part.error("this key is required", key)


def _text(part: Document) -> str:
    if not isinstance(part.data, str):
        raise part.error("is empty" if part.data is None else "must be text; put it in quotes")
    return part.data


def _name(part: Document) -> str:
    name = _text(part)
    if not 0 < len(name) <= MAX_NAME_CHARS:
        raise part.error(f"must have 1 to {MAX_NAME_CHARS} characters")
    return name


def _token(part: Document) -> str:
    text = _text(part)
    try:
        return clean_token(text, "this entry")
    except InvalidInputError as error:
        raise part.error(str(error)) from None


def _namespaces(part: Document) -> frozenset[str]:
    if not isinstance(part.data, list):
        raise part.error("must be a list, such as [vision, speech]")
    for entry in part.entries():
        if "*" in _text(entry):
            raise entry.error("patterns are not supported; the read-only token reads everything")
        if not entry.data.isprintable() or " " in entry.data:
            raise entry.error("must be the name of one namespace")
    return frozenset(part.data)
