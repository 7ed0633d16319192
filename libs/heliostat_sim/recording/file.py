"""A recording on disk: JSON lines in a row of gzip members, so that `zcat` reads it.

Each write is one whole member with its own checksum. A process that is killed can only leave the
last one cut short, which a reader leaves out and the next writer removes.
"""

import fcntl
import gzip
import os
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from heliostat.disk import NO_SPACE
from heliostat.errors import InvalidInputError, LimitExceededError, RefusedError
from heliostat_sim.recording.records import FORMAT, VERSION, Header, Sample, line_of

MAX_MEMBER_BYTES = 64 * 2**20
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_WINDOW = 31
_CHUNK_BYTES = 4096
_HEADER = gzip.compress(line_of(Header(FORMAT, VERSION)), mtime=0)


def is_recording(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(2) == _GZIP_MAGIC
    except OSError:
        return False


class Reader:
    def __init__(self, file: BinaryIO, source: str) -> None:
        self.whole_bytes = 0
        """Up to the end of the last whole member that has been read."""
        self.damaged = False
        """Reading stopped at something other than a cut end."""
        self._file = file
        self._source = source

    def samples(self) -> Iterator[Sample]:
        decoder = msgspec.json.Decoder(Sample)
        for member in self.members():
            try:
                yield from decoder.decode_lines(member)
            except (ValueError, RecursionError) as error:
                raise InvalidInputError(
                    f"{self._source}, byte {self.whole_bytes}: not a sample: {error}"
                ) from error

    def members(self) -> Iterator[bytes]:
        """Those after the header, which is checked."""
        members = self._members()
        first, _, rest = next(members, b"").partition(b"\n")
        try:
            header = msgspec.json.decode(first, type=Header)
        except (ValueError, RecursionError):
            header = None
        if header is None or header.format != FORMAT:
            raise InvalidInputError(
                f"{self._source} is not a recording of `heliostat run --record`"
            )
        if header.version != VERSION:
            raise InvalidInputError(
                f"{self._source} is a recording of version {header.version}, and this Heliostat "
                f"knows version {VERSION}; upgrade Heliostat"
            )
        yield rest
        yield from members

    def _members(self) -> Iterator[bytes]:
        data = b""
        while True:
            inflater, content = zlib.decompressobj(_GZIP_WINDOW), bytearray()
            while not inflater.eof:
                if not (data := data or self._file.read(_CHUNK_BYTES)):
                    return
                try:
                    content += inflater.decompress(data)
                except zlib.error:
                    self.damaged = True
                    return
                if len(content) > MAX_MEMBER_BYTES:
                    raise InvalidInputError(
                        f"{self._source}, byte {self.whole_bytes}: a part of it unpacks to more "
                        f"than the limit of {MAX_MEMBER_BYTES // 2**20} MiB"
                    )
                data = inflater.unused_data
            yield bytes(content)
            self.whole_bytes = self._file.tell() - len(data)


class Writer:
    """Appends to a recording, which it holds a lock on until it is closed."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        """Raises, and changes nothing, if the file is something else or is in use."""
        self._path = path
        self._max_bytes = max_bytes
        self._size: int | None = None
        self._is_open = False
        try:
            self._open()
        except OSError as error:
            # On a full disk, `append` tries again.
            if error.errno not in NO_SPACE:
                raise InvalidInputError(f"cannot record to {path}: {error.strerror}") from error

    def _open(self) -> None:
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        self._file, self._is_open = os.fdopen(descriptor, "r+b", buffering=0), True
        try:
            self._claim()
        except BaseException:
            self.close()
            raise

    def append(self, lines: bytes) -> None:
        """Raises `LimitExceededError` at the size limit. An `OSError` does no lasting harm."""
        if not self._is_open:
            self._open()
        if self._size is None:
            self._size = self._whole_bytes()
        data = (b"" if self._size else _HEADER) + gzip.compress(lines, mtime=0)
        if self._size + len(data) > self._max_bytes:
            raise LimitExceededError(
                f"{self._path} has reached its limit of {self._max_bytes:,} bytes"
            )
        self._file.truncate(self._size)
        self._file.seek(self._size)
        if self._file.write(data) != len(data):
            raise OSError("the disk is full")
        self._size += len(data)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._file.close()

    def _claim(self) -> None:
        if not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
            raise InvalidInputError(f"cannot record to {self._path}: it is not a regular file")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RefusedError(f"another Heliostat is recording to {self._path}") from None
        if self._has_header():
            next(Reader(self._file, str(self._path)).members())

    def _has_header(self) -> bool:
        """False if it is empty, or was cut within its first write."""
        self._file.seek(0)
        start = self._file.read(len(_HEADER))
        self._file.seek(0)
        return len(start) == len(_HEADER) or not _HEADER.startswith(start)

    def _whole_bytes(self) -> int:
        if not self._has_header():
            return 0
        reader = Reader(self._file, str(self._path))
        for _ in reader.members():
            pass
        # A power cut can leave zeros where the last write was to go.
        self._file.seek(reader.whole_bytes)
        if reader.damaged and _GZIP_MAGIC + b"\x08" in self._file.read()[1:]:
            raise InvalidInputError(
                f"{self._path} is damaged at byte {reader.whole_bytes}; record to another file"
            )
        return reader.whole_bytes
