"""The flags of `heliostat ui`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from heliostat_cli.options import gathered
from heliostat_cli.query_options import ServerOptions
from heliostat_web.settings import SiteSettings


@dataclass(frozen=True)
class UiOptions(ServerOptions):
    hub: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Show this hub. Outside a cluster's pod, HELIOSTAT_HUB names it too.",
        ),
    ] = None


@gathered
def ui(
    client: UiOptions,
    listen: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT", help="Where to serve. Any address but loopback needs --plaintext."
        ),
    ] = SiteSettings.listen,
    plaintext: Annotated[
        bool,
        typer.Option(
            "--plaintext",
            help="Serve plain HTTP off loopback, as behind an Ingress. Tokens then travel "
            "unencrypted as far as the site.",
        ),
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A name that readers use for the site, besides loopback and the address that it "
            "listens on. It can be repeated.",
        ),
    ] = None,
    proxy_secret_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Trust a single-sign-on proxy that sends this secret, in the header "
            "X-Heliostat-Proxy-Secret or as the basic-auth password. Its readers need no token, "
            "and see what this command's own token may read.",
        ),
    ] = None,
    cookie_key_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Holds the secret that encrypts cookies. By default one is made, in "
            "~/.local/state/heliostat/cookie-key.",
        ),
    ] = None,
) -> None:
    """Serve a read-only web page about one Heliostat or a hub, and print a link that signs you in.

    With no server named, it shows the Heliostat on this machine, or else the hub on this machine.

    \b
    Examples:
      heliostat ui
      heliostat ui --hub hub.example.com:7464 --hub-ca ca.crt
      heliostat ui --listen 0.0.0.0:7470 --plaintext --allow-host heliostat.example.com
    """
    from heliostat.rpc.auth import read_token
    from heliostat_cli.commands.ui.process import run_site

    settings = SiteSettings(
        listen=listen,
        plaintext=plaintext,
        allowed_hosts=allow_host or (),
        proxy_secret=read_token(proxy_secret_file) if proxy_secret_file else None,
        cookie_key=read_token(cookie_key_file) if cookie_key_file else None,
    )
    run_site(client, settings)
