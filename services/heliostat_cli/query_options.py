"""The flags of the commands that ask a server, which may be a hub."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import typer

from heliostat.errors import InvalidInputError
from heliostat.words.text import sendable
from heliostat_cli.hub_options import HubOptions
from heliostat_cli.options import ClientOptions

EndedOption = Annotated[
    bool, typer.Option("--ended", help="Ask the hub, and include the clusters that have ended.")
]


class Scope(NamedTuple):
    """Which of a hub's clusters a command is about. What is empty selects all."""

    namespace: str = ""
    cluster: str = ""


@dataclass(frozen=True)
class ServerOptions(HubOptions, ClientOptions):
    """For a command that a cluster's own Heliostat and a hub can both answer."""

    hub: str | None = None


@dataclass(frozen=True)
class QueryOptions(ServerOptions):
    """With the flags that choose among a hub's clusters."""

    hub: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Ask this hub. HELIOSTAT_HUB names it too, and outside a cluster's pod sends "
            "`cost`, `savings`, `why --since` and `llm list` there.",
        ),
    ] = None
    all_clusters: Annotated[
        bool, typer.Option("--all-clusters", "-A", help="Ask the hub about all of its clusters.")
    ] = False
    cluster: Annotated[
        str | None,
        typer.Option(
            metavar="[NAMESPACE/]NAME",
            help="Ask the hub about this cluster: its name, its RayJob's or RayService's, or the "
            "start of its uid.",
        ),
    ] = None
    namespace: Annotated[
        str | None,
        typer.Option("--namespace", "-n", metavar="NAME", help="Ask the hub about this namespace."),
    ] = None

    def scope(self) -> Scope:
        # An empty shell variable must not turn one team's report into everyone's.
        if self.namespace == "":
            raise InvalidInputError("--namespace is empty")
        namespace, cluster = self.namespace or "", self.cluster or ""
        if "/" in cluster:
            own, _, cluster = cluster.partition("/")
            if own and namespace and own != namespace:
                raise InvalidInputError(
                    f"--cluster names the namespace {own!r}, and --namespace names {namespace!r}"
                )
            namespace = own or namespace
        if self.cluster is not None and not cluster:
            raise InvalidInputError(
                f"--cluster must be NAME or NAMESPACE/NAME, not {self.cluster!r}"
            )
        return Scope(sendable(namespace), sendable(cluster))


@dataclass(frozen=True)
class OwnClusterOptions(ClientOptions):
    """For a command that a hub cannot answer. It takes a hub's flags only to say so."""

    hub: Annotated[str | None, typer.Option(hidden=True)] = None
    cluster: Annotated[str | None, typer.Option(hidden=True)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hub is not None or self.cluster is not None:
            flag = "--hub" if self.hub is not None else "--cluster"
            raise InvalidInputError(not_for_a_hub(f"{flag} asks a hub"))


def not_for_a_hub(cause: str) -> str:
    return (
        f"{cause}, and a hub cannot answer this command: it only keeps what clusters report. "
        "Run it beside the cluster's own Heliostat, as with `kubectl exec`, or give that "
        "Heliostat's --address"
    )
