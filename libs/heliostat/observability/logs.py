"""Log set-up. The options mean what the flags of Ray's `monitor.py` mean."""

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

from heliostat.errors import InvalidInputError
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
    handler = _rotating(options.file, options) if options.file else logging.StreamHandler()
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


def _add_trace_id(_: WrappedLogger, __: str, event: EventDict) -> EventDict:
    if traceparent := current_traceparent():
        event["trace_id"] = traceparent.split("-")[1]
    return event


def _as_message(logger: WrappedLogger, method: str, event: EventDict) -> str:
    event = structlog.processors.format_exc_info(logger, method, event)
    name, traceback = event.pop("event"), event.pop("exception", None)
    line = " ".join([str(name), *(f"{key}={value!r}" for key, value in event.items())])
    return f"{line}\n{traceback}" if traceback else line


def _rotating(path: Path, options: LogOptions) -> logging.handlers.RotatingFileHandler:
    try:
        if not path.parent.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
        return logging.handlers.RotatingFileHandler(
            path,
            maxBytes=options.rotate_bytes,
            backupCount=options.rotate_backups,
            encoding="utf-8",
        )
    except OSError as error:
        raise InvalidInputError(f"cannot write the log {path}: {error.strerror}") from error


def _redirect(options: LogOptions) -> None:
    """Point the descriptors themselves at the files, so that gRPC's own output follows too."""
    files: dict[Path, list[int]] = {}
    for descriptor, path in ((1, options.stdout_file), (2, options.stderr_file)):
        if path is not None:
            files.setdefault(path.resolve(), []).append(descriptor)
    for path, descriptors in files.items():
        handler = _rotating(path, options)
        _point(handler, descriptors)
        if options.rotate_bytes and options.rotate_backups:
            threading.Thread(target=_rotate, args=(handler, descriptors), daemon=True).start()


def _point(handler: logging.FileHandler, descriptors: list[int]) -> None:
    assert handler.stream is not None
    for descriptor in descriptors:
        os.dup2(handler.stream.fileno(), descriptor)


def _rotate(handler: logging.handlers.RotatingFileHandler, descriptors: list[int]) -> None:
    while True:
        time.sleep(REDIRECT_CHECK_S)
        if os.fstat(descriptors[0]).st_size >= int(handler.maxBytes):
            handler.doRollover()
            _point(handler, descriptors)
