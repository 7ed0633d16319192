"""Subclasses that correct faults in Ray's AWS, Azure and GCP plugins, from Ray 2.47 to 2.61.

Ray's classes cannot be imported without their clouds' SDKs, so each subclass is made when its
plugin is loaded. An `external` plugin that extends one of Ray's is corrected too.

One fault is not corrected: vSphere's plugin forgets across a restart which config a machine was
launched with.
"""

import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

_GCP_COLLECTIONS = ("instances", "projects", "locations", "nodes")


def corrected(kind: Any) -> Any:
    for base in kind.__mro__:
        if fix := _FIXES.get(base.__name__):
            return fix(kind)
    return kind


def launch_wait_s(kind: Any) -> float:
    """How long the plugin's launch call waits for new machines by design. Azure's is 900 s."""
    azure = (base for base in kind.__mro__ if base.__name__ == "AzureNodeProvider")
    return sum(sys.modules[base.__module__].AUTOSCALER_NODE_START_WAIT_S for base in azure)


def _aws(kind: Any) -> Any:
    class AwsPlugin(kind):  # type: ignore[misc]
        """Ray writes the tags of many machines in one batch. If EC2 refuses the batch, Ray never
        wakes the threads that wait for it, and the next one blocks with the lock that listing
        needs. Here the batch ends, and each caller tries again for its own machine alone."""

        def __init__(self, *arguments: Any) -> None:
            self._untagged: set[str] = set()
            super().__init__(*arguments)

        def set_node_tags(self, node_id: str, tags: Mapping[str, str]) -> None:
            super().set_node_tags(node_id, tags)
            if node_id in self._untagged:
                self._untagged.discard(node_id)
                self._create_tags({pair: [node_id] for pair in tags.items()})

        def _update_node_tags(self) -> None:
            batch = set(self.tag_cache_pending)
            try:
                super()._update_node_tags()
            except Exception:
                self.tag_cache_pending.clear()
                self._untagged |= batch

    return AwsPlugin


def _azure(kind: Any) -> Any:
    class AzurePlugin(kind):  # type: ignore[misc]
        """Two launch calls at once would both count the same stopped VMs as theirs, and so launch
        too few. Here each call reserves the VMs that it will start."""

        def __init__(self, *arguments: Any) -> None:
            self._reserving = threading.Lock()
            self._reserved: set[str] = set()
            self._own_call = threading.local()
            super().__init__(*arguments)

        def create_node(self, node_config: Any, tags: Any, count: int) -> Any:
            self._own_call.count, self._own_call.taken = count, []
            try:
                return super().create_node(node_config, tags, count)
            finally:
                with self._reserving:
                    self._reserved.difference_update(self._own_call.taken)
                del self._own_call.count

        def stopped_nodes(self, tag_filters: Any) -> Any:
            if not hasattr(self._own_call, "count"):
                return super().stopped_nodes(tag_filters)
            with self._reserving:
                stopped = super().stopped_nodes(tag_filters)
                taken = [vm for vm in stopped if vm not in self._reserved][: self._own_call.count]
                self._reserved.update(taken)
                self._own_call.taken += taken
            return taken

    return AzurePlugin


def _gcp(kind: Any) -> Any:
    class GcpPlugin(kind):  # type: ignore[misc]
        """Ray reads only the first page of a list, which has at most 500 VMs."""

        def _construct_clients(self) -> None:
            # The plugin calls this again after a broken connection, while others may be listing.
            with self.lock:
                super()._construct_clients()
                for each in self.resources.values():
                    each.resource = _PagingClient(each.resource)

    return GcpPlugin


class _PagingClient:
    """Google's client for Compute Engine or for TPUs, whose `list` requests return every page."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._client, name)
        return (lambda: _PagingClient(member())) if name in _GCP_COLLECTIONS else member

    def list(self, **query: Any) -> "_AllPages":
        return _AllPages(self._client, query)


class _AllPages:
    def __init__(self, collection: Any, query: Mapping[str, Any]) -> None:
        self._collection, self._query = collection, query

    def execute(self, **options: Any) -> dict[str, list[Any]]:
        """A page that fails makes the whole list fail, since a part would hide machines."""
        whole: dict[str, list[Any]] = {"items": [], "nodes": []}
        request = self._collection.list(**self._query)
        while request is not None:
            page = request.execute(**options)
            for key, machines in whole.items():
                machines += page.get(key, ())
            request = self._collection.list_next(request, page)
        return whole


_FIXES: dict[str, Callable[[Any], Any]] = {
    "AWSNodeProvider": _aws,
    "AzureNodeProvider": _azure,
    "GCPNodeProvider": _gcp,
}
