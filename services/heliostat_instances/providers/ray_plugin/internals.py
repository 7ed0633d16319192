"""All that we use of Ray's private autoscaler modules. It is loaded on first use."""

import functools
import importlib
import inspect
import logging
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from heliostat.errors import UnsupportedError

_PRIVATE = "ray.autoscaler._private"
_PLACES = {
    "prepare_config": "util.prepare_config",
    "validate_config": "util.validate_config",
    "hash_launch": "util.hash_launch_conf",
    "hash_runtime": "util.hash_runtime_conf",
    "runtime_hashes": "util._hash_cache",
    "plugin_class": "providers._get_node_provider_cls",
    "updater": "updater.NodeUpdater",
    "record_local_head": "local.node_provider.record_local_head_state_if_needed",
}
_UPDATER_TAKES = {"node_labels", "process_runner", "use_internal_ip", "docker_config"}

# These are written on machines that outlive any version of Ray, and so cannot change.
NAME_TAG = "ray-node-name"
KIND_TAG = "ray-node-type"
TYPE_TAG = "ray-user-node-type"
STATUS_TAG = "ray-node-status"
LAUNCH_CONFIG_TAG = "ray-launch-config"
RUNTIME_CONFIG_TAG = "ray-runtime-config"
LAUNCH_TAG = "ray-launch-request"
HEAD, WORKER = "head", "worker"
UNINITIALIZED, WAITING_FOR_SSH = "uninitialized", "waiting-for-ssh"
UP_TO_DATE, UPDATE_FAILED = "up-to-date", "update-failed"

# How the clouds say that they have no capacity, or that a quota is used up.
NO_ROOM = re.compile(
    r"quota|capacity|exhausted|stock|AllocationFailed|Overconstrained|SkuNotAvailable"
    r"|LimitExceeded",
    re.IGNORECASE,
)
_OPENING_CHARS, _TELLING_CHARS = 80, 400

_hashing = threading.Lock()


@dataclass(frozen=True, slots=True)
class Internals:
    prepare_config: Callable[..., dict[str, Any]]
    validate_config: Callable[..., None]
    hash_launch: Callable[..., str]
    hash_runtime: Callable[..., tuple[str, str | None]]
    runtime_hashes: dict[bytes, str]
    plugin_class: Callable[..., Any]
    updater: Callable[..., Any]
    record_local_head: Callable[..., None]


@functools.cache
def load() -> Internals:
    try:
        version = metadata.version("ray")
    except metadata.PackageNotFoundError:
        raise UnsupportedError(
            "a VM cluster needs Ray's plugins: install the `ray` extra, heliostat[ray]"
        ) from None
    try:
        found = Internals(**{name: _find(place) for name, place in _PLACES.items()})
        if lacking := _UPDATER_TAKES - inspect.signature(found.updater).parameters.keys():
            raise AttributeError(f"its NodeUpdater takes no {min(lacking)}")
        # Ray prints its progress for `ray up`. Failures reach us as exceptions.
        _find("cli_logger.cli_logger")._print = lambda *_, **__: None
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(
            f"Ray {version} lacks a private part that VM clusters need ({error}); use a version "
            "that Heliostat's docs list, or Ray's own autoscaler"
        ) from error
    logging.getLogger("ray.autoscaler").setLevel(logging.ERROR)
    return found


def hash_runtime(*parts: object) -> tuple[str, str | None]:
    """Ray keeps a hash for the life of its process, even if a mounted file changes meanwhile."""
    with _hashing:
        load().runtime_hashes.clear()
        return load().hash_runtime(*parts, True)


def _find(place: str) -> Any:
    module, _, name = place.rpartition(".")
    return getattr(importlib.import_module(f"{_PRIVATE}.{module}"), name)


def words_of(error: BaseException) -> str:
    """Short enough to show. Azure nests the cause inside several general errors, so a long text
    keeps its opening, and then the part that names a lack of capacity, or else its end."""
    text = whole_text(error)
    if len(text) <= _OPENING_CHARS + _TELLING_CHARS:
        return text
    start = len(text) - _TELLING_CHARS
    if found := NO_ROOM.search(text):
        start = max(text.rfind(" ", 0, found.start()) + 1, found.start() - _OPENING_CHARS)
    if start <= _OPENING_CHARS:
        return f"{text[: _OPENING_CHARS + _TELLING_CHARS]}..."
    end = start + _TELLING_CHARS
    return f"{text[:_OPENING_CHARS]}... {text[start:end]}{'...' * (end < len(text))}"


def whole_text(error: BaseException) -> str:
    """The cloud's own, which Ray may have wrapped in an exception that says nothing."""
    if hasattr(error, "category") and hasattr(error, "description"):
        return f"{error.category}: {error.description}"
    text = str(error)
    is_empty = not text or "cli_logger.abort" in text or isinstance(error, SystemExit)
    if is_empty and (inner := error.__cause__ or error.__context__):
        return whole_text(inner)
    if isinstance(error, SystemExit):
        return f"the plugin tried to exit, with {error.code!r}"
    if isinstance(error, KeyError):
        return f"{text} is missing"
    return " ".join(text.split()) or type(error).__name__
