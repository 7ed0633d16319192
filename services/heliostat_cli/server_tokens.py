"""The full token and the read-only token that a server takes."""

from dataclasses import replace
from pathlib import Path

import structlog

from heliostat.errors import InvalidInputError
from heliostat.rpc import default_token
from heliostat.rpc.auth import Security
from heliostat_cli.options import given_token

log = structlog.get_logger()


def with_server_tokens(
    security: Security, token_file: Path | None, read_token_file: Path | None
) -> tuple[Security, str | None]:
    """Also returns where the token came from: a file, a variable, or `memory`."""
    read_token = given_token(read_token_file, "HELIOSTAT_READ_TOKEN", to_serve=True)
    if security.is_default:
        token, source = _default_token()
        read_token = read_token or default_token.read_only_token(token)
        return replace(security, token=token, read_token=read_token), source
    if read_token and security.token in (None, read_token):
        raise InvalidInputError(
            "a read-only token needs a different full token beside it (HELIOSTAT_TOKEN or "
            "--token-file); otherwise whoever holds it could change things too"
        )
    given = str(token_file or "HELIOSTAT_TOKEN") if security.token else None
    return replace(security, read_token=read_token), given


def _default_token() -> tuple[str, str]:
    if problem := default_token.token_file_problem():
        log.warning("replacing_token_file", cause=problem)
    token, path = default_token.make_token(), str(default_token.token_path())
    if default_token.stored_token():
        return token, path
    detail = "the token is held in memory, and changes when the server restarts"
    log.warning("cannot_write_token_file", path=path, detail=detail)
    return token, "memory"
