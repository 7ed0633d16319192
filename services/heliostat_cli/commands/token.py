"""`heliostat token`."""

from typing import Annotated

import typer

from heliostat.errors import NotFoundError
from heliostat_cli.options import ReadTokenFile, TokenFile, given_token


def token(
    read_only: Annotated[
        bool, typer.Option("--read-only", help="The token for people who may look but not act.")
    ] = False,
    token_file: TokenFile = None,
    read_token_file: ReadTokenFile = None,
) -> None:
    """Print the token that this user's servers take, for grpcurl and other clients.

    \b
    Examples:
      HELIOSTAT_TOKEN=$(heliostat token) node client.js
      heliostat token --read-only
    """
    from heliostat.rpc import default_token

    full = given_token(token_file, "HELIOSTAT_TOKEN")
    chosen = given_token(read_token_file, "HELIOSTAT_READ_TOKEN") if read_only else full
    if chosen:
        print(chosen)
    elif full:
        raise NotFoundError(
            f"{'--token-file' if token_file else 'HELIOSTAT_TOKEN'} is set, so there is no default "
            "read-only token; unset it, or set HELIOSTAT_READ_TOKEN or --read-token-file too"
        )
    elif made := default_token.find_token():
        print(default_token.read_only_token(made) if read_only else made)
    elif problem := default_token.token_file_problem():
        raise NotFoundError(f"{problem}; the next server to start makes a new token")
    else:
        raise NotFoundError(
            f"there is no token in {default_token.token_path()}; a server makes it when it starts, "
            "so run this command afterwards, as the server's user"
        )
