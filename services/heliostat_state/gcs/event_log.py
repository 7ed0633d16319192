"""Writes `event_AUTOSCALER.log`, from which Ray's dashboard serves `ray list cluster-events`."""

import asyncio
import base64
import contextlib
import json
import os
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from heliostat.errors import HeliostatError
from heliostat.observability.ray_logs import RayLog, ray_folder
from heliostat_state import keys
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.reflection import UnknownFormError, node_records

_FILE = "logs/events/event_AUTOSCALER.log"


class EventLog:
    """Where Ray's session folder is on another machine, nothing is written."""

    def __init__(self, client: GcsClient) -> None:
        self._client = client
        self._session: tuple[str, bytes] | None = None
        self._file: RayLog | None = None

    async def write(self, lines: Sequence[str], session_name: str, head_id: bytes) -> None:
        if self._session != (session_name, head_id):
            try:
                folder = await self._session_folder(session_name, head_id)
            except (HeliostatError, UnknownFormError):
                return
            self._session = session_name, head_id
            self._file = RayLog(folder / _FILE) if folder else None
        if self._file is not None and lines:
            await asyncio.to_thread(self._file.append, "\n".join(map(_event, lines)))

    async def _session_folder(self, session_name: str, head_id: bytes) -> Path | None:
        # First, since a sidecar may have Ray's volume at another path than Ray has.
        usual = ray_folder() / session_name
        with contextlib.suppress(OSError):
            if session_name and usual.is_dir():
                return usual
        # Older versions of Ray keep it under this key, and newer ones in the node's record.
        stored = await self._client.get(keys.SESSION_DIR)
        path = os.fsdecode(stored) if stored else await self._of_node(head_id)
        return Path(path) if path else None

    async def _of_node(self, node_id: bytes) -> str:
        selector = {"node_id": base64.b64encode(node_id).decode()}
        nodes = await node_records(self._client, {"node_selectors": [selector]})
        return next((getattr(node, "session_dir", "") for node in nodes), "")


def _event(message: str) -> str:
    event = {
        "event_id": os.urandom(18).hex(),
        "source_type": "AUTOSCALER",
        "source_hostname": socket.gethostname(),
        "source_pid": os.getpid(),
        # Drivers do not print this level. They get the same lines through the GCS.
        "severity": "DEBUG",
        "label": "",
        "message": message,
        "timestamp": str(int(time.time())),
        "custom_fields": {},
    }
    return json.dumps(event)
