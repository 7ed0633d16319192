"""Heliostat's Python clients. The names in `__all__` are public, and `docs/api.md` shows their use.

So are the modules `clusters` and `models`. The others are internal, as are the clients with which
the services call each other.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "AsyncClient",
    "AsyncClusterClient",
    "AsyncHubClient",
    "Client",
    "ClusterClient",
    "HubClient",
    "TlsFiles",
]

if TYPE_CHECKING:
    from heliostat.client.clusters import AsyncClusterClient, ClusterClient
    from heliostat.client.environment import TlsFiles
    from heliostat.client.hub import AsyncHubClient, HubClient
    from heliostat.client.scaling import AsyncClient, Client
else:
    # Every service imports this package, and none should pay for a client that it does not use.
    _MODULES = {
        "AsyncClient": "scaling",
        "AsyncClusterClient": "clusters",
        "AsyncHubClient": "hub",
        "Client": "scaling",
        "ClusterClient": "clusters",
        "HubClient": "hub",
        "TlsFiles": "environment",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
