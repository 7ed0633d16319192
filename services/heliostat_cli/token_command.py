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
      export HELIOSTAT_TOKEN=$(heliostat token)
      heliostat token --read-only
    """
    from heliostat.rpc.default_token import find_token, read_only_token, token_path

    full = given_token(token_file, "HELIOSTAT_TOKEN")
    chosen = given_token(read_token_file, "HELIOSTAT_READ_TOKEN") if read_only else full
    if chosen:
        print(chosen)
    elif full:
        raise NotFoundError(
            "a server that is given its token has a read-only one only if it is given that too, "
            "with HELIOSTAT_READ_TOKEN or --read-token-file"
        )
    elif made := find_token():
        print(read_only_token(made) if read_only else made)
    else:
        raise NotFoundError(
            f"there is no token in {token_path()}; a server makes it when it starts, so run this "
            "command afterwards, as the server's user"
        )
