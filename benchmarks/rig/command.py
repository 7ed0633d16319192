"""The flags, progress lines and exit statuses that the benchmarks have in common."""

import argparse
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from benchmarks.rig.contenders import Contender
from benchmarks.rig.waiting import defer_signals
from heliostat.errors import HeliostatError

INTERRUPTED = 130


def parser_for(
    name: str, description: str | None, contenders: Sequence[Contender]
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks.{name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if keys := [contender.key for contender in contenders]:
        parser.add_argument(
            "--only",
            nargs="+",
            choices=keys,
            default=keys,
            metavar="NAME",
            help=f"measure only these, of: {', '.join(keys)}",
        )
    parser.add_argument("--json", type=_new_file, metavar="FILE", help="also write the raw figures")
    return parser


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return number


def _new_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError("must name a file in a folder that exists")
    return path


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def write_json(path: Path | None, document: Mapping[str, object]) -> None:
    if path is not None:
        path.write_text(json.dumps(document, indent=2) + "\n")


def run(benchmark: Callable[[], None]) -> None:
    """A missed target is a result, so only a failure to measure makes the exit status non-zero."""
    defer_signals()
    try:
        benchmark()
    except KeyboardInterrupt:
        progress("Interrupted; every process has ended.")
        sys.exit(INTERRUPTED)
    except HeliostatError as error:
        sys.exit(f"The benchmark failed: {error}")
