"""The CA and the certificate that a hub makes for itself when it is given none."""

import asyncio
import os
import socket
import tempfile
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import structlog

from heliostat.errors import InvalidInputError, RefusedError
from heliostat.rpc import certificates
from heliostat.rpc.auth import Tls

log = structlog.get_logger()

CHECK_INTERVAL_S = 3600.0

_FILES = ("tls.crt", "tls.key", "ca.crt")


def host_names(listen_host: str, extra: Sequence[str]) -> list[str]:
    """The names under which clients may dial this machine."""
    found = ["localhost", "127.0.0.1", "::1", socket.gethostname(), socket.getfqdn(), listen_host]
    usable = [each for each in found if certificates.is_host(each)]
    return [each for each in dict.fromkeys([*usable, *extra]) if each not in ("0.0.0.0", "::")]


class OwnCertificate:
    """A renewal keeps the CA's key and name, so clients go on trusting the copy that they have."""

    def __init__(self, folder: Path, hosts: Sequence[str]) -> None:
        self._folder, self._hosts = folder, hosts
        self.ca_file = folder / "ca.crt"
        self.problem: str | None = None
        self._renew()
        self.tls = Tls.load(folder / "tls.crt", folder / "tls.key", None)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(CHECK_INTERVAL_S)
            try:
                self._renew()
                self.problem = None
            except (InvalidInputError, RefusedError) as error:
                self.problem = str(error)
                log.warning("cannot_renew_certificate", detail=self.problem)

    def _renew(self) -> None:
        folder = self._folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not (key_file := folder / certificates.CA_KEY).exists():
                _write(key_file, certificates.new_key())
            stored = {
                name: (folder / name).read_bytes() for name in _FILES if (folder / name).exists()
            }
            now = datetime.now(UTC)
            made = certificates.renewed(key_file.read_bytes(), self._hosts, now, stored)
            for name, content in made.items():
                _write(folder / name, content)
        except (OSError, InvalidInputError) as error:
            kind = RefusedError if isinstance(error, OSError) else InvalidInputError
            cause = getattr(error, "strerror", error)
            raise kind(f"cannot make the hub's certificate in {folder}: {cause}") from error
        if made:
            log.info("made_certificate", hosts=list(self._hosts))


def _write(path: Path, content: bytes) -> None:
    """All or nothing, even if the power fails. Only the hub's user can read a key."""
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        try:
            if path.suffix == ".crt":
                os.fchmod(file.fileno(), 0o644)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            Path(file.name).replace(path)
        finally:
            Path(file.name).unlink(missing_ok=True)
