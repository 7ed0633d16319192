"""The commands that ask a running Heliostat."""

import typer

from heliostat_cli.options import (
    DEFAULT_ADDRESS,
    Output,
    OutputOption,
    ServerAddress,
    TlsCa,
    TlsCert,
    TlsKey,
    TokenFile,
    address_of,
    security_of,
)


def status(
    address: ServerAddress = DEFAULT_ADDRESS,
    output: OutputOption = Output.TEXT,
    token_file: TokenFile = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_ca: TlsCa = None,
) -> None:
    """Show whether scaling is healthy, what runs, and what waits and why. Exits 1 if unhealthy."""
    from heliostat_cli import queries, reports
    from heliostat_cli.status_view import status_view

    security = security_of(token_file, tls_cert, tls_key, tls_ca)
    answer = queries.ask(address_of(address, "--address"), security, queries.status)
    if output is Output.JSON:
        reports.print_json(reports.as_data(answer))
    else:
        reports.console().print(status_view(answer))
    raise typer.Exit(0 if answer.healthy else 1)
