"""The site's URLs. All that a view shows is in its URL, so that it can be pasted into a chat."""

from urllib.parse import urlencode

from starlette.requests import Request

from heliostat.api.telemetry.v1.cluster_info_pb2 import ClusterInfo
from heliostat.wire.hub_words import UID_CHARS


def url(path: str, **query: object) -> str:
    """Leaves out what is empty."""
    given = {key: value for key, value in query.items() if value}
    return f"{path}?{urlencode(given)}" if given else path


def scope_of(cluster: ClusterInfo) -> dict[str, str]:
    """What selects this cluster on a hub, and no later one of the same name."""
    name = cluster.uid if len(cluster.uid) >= UID_CHARS else cluster.name
    return {"namespace": cluster.namespace, "cluster": name}


class Links:
    def __init__(self, request: Request) -> None:
        self.path, self.query = request.url.path, dict(request.query_params)
        self.scope = {key: self.query.get(key, "") for key in ("namespace", "cluster")}

    def to(self, path: str, cluster: ClusterInfo | None = None, /, **query: object) -> str:
        """Another page about the same cluster or namespace, or else about `cluster`."""
        return url(path, **(scope_of(cluster) if cluster and cluster.name else self.scope) | query)

    def here(self, path: str = "", /, **changes: object) -> str:
        """This view with some things changed, from its first page."""
        return url(path or self.path, **self.query | {"page": ""} | changes)

    def kept(self, *fields: str) -> dict[str, str]:
        """What a form with these fields must send too, to change nothing else."""
        return {key: x for key, x in self.query.items() if x and key not in (*fields, "page")}
