"""Log set-up. The options mean what the flags of Ray's `monitor.py` mean."""

import contextlib
import io
import logging
import logging.handlers
import os
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from heliostat.disk import NO_SPACE
from heliostat.errors import InvalidInputError
from heliostat.observability import out_of_memory
from heliostat.observability.tracing import current_traceparent

REDIRECT_CHECK_S = 1.0


@dataclass(frozen=True, slots=True)
class LogOptions:
    level: str = "info"
    format: str | None = None
    """A format of Python's `logging`. Without one: JSON, or plain columns on a terminal."""
    file: Path | None = None
    rotate_bytes: int = 512 * 2**20
    rotate_backups: int = 5
    stdout_file: Path | None = None
    stderr_file: Path | None = None


def configure_logging(options: LogOptions) -> None:
    layout = _layout(options.format)
    _redirect(options)
    handler = _LogFile(options.file, options) if options.file else logging.StreamHandler()
    renderers: list[Processor]
    if layout is not None:
        renderers = [_as_message]
    else:
        renderers = [structlog.stdlib.add_log_level, structlog.processors.TimeStamper("iso")]
        if options.file is None and sys.stderr.isatty():
            plain = structlog.dev.plain_traceback
            colours = not os.environ.get("NO_COLOR")
            renderers.append(
                structlog.dev.ConsoleRenderer(colors=colours, exception_formatter=plain)
            )
        else:
            renderers += [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *renderers],
            fmt=layout or "%(message)s",
        )
    )
    logging.basicConfig(handlers=[handler], level=options.level.upper(), force=True)
    # At debug level these two would log every poll.
    for library in ("asyncio", "grpc"):
        logging.getLogger(library).setLevel(max(logging.root.level, logging.INFO))
    # These log every request to Kubernetes, one of them at info level.
    for library in ("httpx2", "httpcore2"):
        logging.getLogger(library).setLevel(max(logging.root.level, logging.WARNING))
    structlog.configure(
        processors=[
            _check_memory,
            structlog.stdlib.filter_by_level,
            _add_trace_id,
            structlog.stdlib.ProcessorFormatter.wrap_for_formatter,
        ],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.stdlib.BoundLogger,
    )


def _layout(text: str | None) -> str | None:
    if text:
        try:
            logging.Formatter(text).format(logging.makeLogRecord({"levelno": 0}))
        except (ValueError, TypeError) as error:
            raise InvalidInputError(f"--logging-format {text!r}: {error}") from error
    return text or None


def _check_memory(_: WrappedLogger, __: str, event: EventDict) -> EventDict:
    out_of_memory.check()
    return event


def _add_trace_id(_: WrappedLogger, __: str, event: EventDict) -> EventDict:
    if traceparent := current_traceparent():
        event["trace_id"] = traceparent.split("-")[1]
    return event


def _as_message(logger: WrappedLogger, method: str, event: EventDict) -> str:
    event = structlog.processors.format_exc_info(logger, method, event)
    name, traceback = event.pop("event"), event.pop("exception", None)
    line = " ".join([str(name), *(f"{key}={value!r}" for key, value in event.items())])
    return f"{line}\n{traceback}" if traceback else line


class _LogFile(logging.handlers.RotatingFileHandler):
    """While its disk is full, lines go to standard error."""

    def __init__(self, path: Path, options: LogOptions) -> None:
        size, count = options.rotate_bytes, options.rotate_backups
        super().__init__(path, maxBytes=size, backupCount=count, encoding="utf-8", delay=True)
        try:
            self.ensure_open()
        except OSError as error:
            if error.errno not in NO_SPACE:
                raise InvalidInputError(f"cannot write the log {path}: {error.strerror}") from error

    def ensure_open(self) -> int:
        """Returns the file's descriptor."""
        self.stream = self.stream or self._open()
        return self.stream.fileno()

    def _open(self) -> io.TextIOWrapper:
        if not (folder := Path(self.baseFilename).parent).exists():
            folder.mkdir(parents=True, exist_ok=True)
        return super()._open()

    def handleError(self, record: logging.LogRecord) -> None:
        if getattr(sys.exception(), "errno", None) not in NO_SPACE:
            super().handleError(record)
            return
        with contextlib.suppress(OSError):
            os.write(2, f"{self.format(record)}\n".encode(errors="replace"))


def _redirect(options: LogOptions) -> None:
    """Point the descriptors themselves at the files, so that gRPC's own output follows too."""
    files: dict[Path, list[int]] = {}
    for descriptor, path in ((1, options.stdout_file), (2, options.stderr_file)):
        if path is not None:
            files.setdefault(path.resolve(), []).append(descriptor)
    for path, descriptors in files.items():
        file = _LogFile(path, options)
        _point(file, descriptors)
        threading.Thread(target=_rotate, args=(file, descriptors), daemon=True).start()


def _point(file: _LogFile, descriptors: list[int]) -> None:
    """If a full disk keeps the file from being made, they stay as they are until the next try."""
    with contextlib.suppress(OSError):
        for descriptor in descriptors:
            os.dup2(file.ensure_open(), descriptor)


def _rotate(file: _LogFile, descriptors: list[int]) -> None:
    while True:
        time.sleep(REDIRECT_CHECK_S)
        with contextlib.suppress(OSError):
            if file.backupCount and 0 < int(file.maxBytes) <= os.fstat(file.ensure_open()).st_size:
                file.doRollover()
        _point(file, descriptors)
