"""`heliostat`, with a provider in memory that prints each change as a line of JSON.

The first argument is a JSON file with the node type of each machine that exists at the start.
The second is JSON with the switches that `stage.staged` describes.
"""

import asyncio
import itertools
import json
import sys
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

from heliostat.errors import RefusedError, StaleError
from heliostat.model.fleet import Fleet
from heliostat.model.provider import Capabilities, Change, Observation, ObservedInstance, Phase
from heliostat.model.snapshot import Snapshot
from heliostat.model.spec import ClusterSpec
from heliostat_autoscaler.actor_cache import ActorCache
from heliostat_cli.main import main
from heliostat_state.gcs.source import GcsSource


class InstantProvider:
    capabilities = Capabilities()

    def __init__(self, machines: Mapping[str, str]) -> None:
        self._machines = {
            name: ObservedInstance(name, kind, Phase.UP, time.time(), is_head=kind == "head")
            for name, kind in machines.items()
        }
        self._targets = Counter(kind for kind in machines.values() if kind != "head")
        self._revision = 0
        self._serials = itertools.count()

    async def observe(self) -> Observation:
        return Observation(str(self._revision), tuple(self._machines.values()), dict(self._targets))

    async def apply(self, change: Change, spec: ClusterSpec) -> Mapping[str, str]:
        called_s, made = time.monotonic(), {}
        if change.revision != str(self._revision):
            raise StaleError("the machines have changed")
        self._revision += 1
        for kind, group in change.groups.items():
            self._targets[kind] -= sum(
                bool(self._machines.pop(each, None)) for each in group.remove
            )
            for _ in range(group.target - self._targets[kind]):
                name = f"{kind}-new-{next(self._serials)}"
                self._machines[name] = ObservedInstance(name, kind, Phase.UP, time.time())
                self._targets[kind] += 1
                made[name] = kind
        print(json.dumps({"called_s": called_s, "made": made}), flush=True)
        return {}

    async def wait_for_change(self) -> None:
        """Nothing changes but through `apply`."""
        await asyncio.Event().wait()

    async def close(self) -> None:
        """It holds nothing."""


_add_to = ActorCache.add_to


async def _always_wanted(
    cache: ActorCache, snapshot: Snapshot, fleet: Fleet, **_: bool
) -> Snapshot:
    return await _add_to(cache, snapshot, fleet, is_wanted=True)


if __name__ == "__main__":
    provider = InstantProvider(json.loads(Path(sys.argv.pop(1)).read_text()))
    switches = json.loads(sys.argv.pop(1))
    if switches["actor_list"]:
        mock.patch.object(ActorCache, "add_to", _always_wanted).start()
    if not switches["holders"]:
        mock.patch.object(GcsSource, "usage_by_owner", side_effect=RefusedError("off")).start()
    with mock.patch("heliostat_instances.service.make_provider", return_value=provider):
        main()
