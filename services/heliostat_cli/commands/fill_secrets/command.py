"""The flags of `heliostat fill-secrets`."""

from typing import Annotated

import typer

from heliostat.errors import InvalidInputError


def fill_secrets(
    namespace: Annotated[str, typer.Option(metavar="NAME", help="Where the Secrets are.")],
    token: Annotated[
        list[str] | None,
        typer.Option(metavar="SECRET/KEY", help="Put a random token here. It can be repeated."),
    ] = None,
    ca: Annotated[
        str | None, typer.Option(metavar="SECRET", help="Keeps the key that signs certificates.")
    ] = None,
    tls: Annotated[
        str | None, typer.Option(metavar="SECRET", help="Gets the services' certificate.")
    ] = None,
    client_tls: Annotated[
        str | None, typer.Option(metavar="SECRET", help="Gets a certificate for clients only.")
    ] = None,
    host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name or IP of the services. It can be repeated."),
    ] = None,
) -> None:
    """Put tokens and TLS certificates into empty Kubernetes Secrets. The Helm chart runs this.

    A token that is there is kept. A certificate is renewed after half of its life.

    \b
    Example:
      heliostat fill-secrets --namespace ray --token heliostat-token/token
    """
    tokens = [each.partition("/")[::2] for each in token or ()]
    if not all(name and key for name, key in tokens):
        raise InvalidInputError("--token must be SECRET/KEY, such as heliostat-token/token")
    if bool(tls or client_tls) != bool(ca) or bool(tls) != bool(host):
        raise InvalidInputError("--ca goes with --tls or --client-tls, and --tls with --host")

    import asyncio

    from heliostat_cli.commands.fill_secrets.fill import fill

    certificates = {name: hosts for name, hosts in ((tls, host), (client_tls, None)) if name}
    asyncio.run(fill(namespace, tokens, ca, certificates))
