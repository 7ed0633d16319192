"""Notices when something else keeps setting a group's `replicas`."""

from collections import deque
from collections.abc import Iterator

from heliostat.model.reason import duration
from heliostat_instances.providers.kuberay.raycluster import LiveCluster

WINDOW_S = 900.0
# One such write is someone scaling by hand, or applying a manifest.
WRITES_OF_A_RIVAL = 2


class ConflictingWrites:
    def __init__(self) -> None:
        self._writes: deque[tuple[float, str, str, int]] = deque(maxlen=1000)

    def note(self, before: LiveCluster, after: LiveCluster, now_s: float) -> None:
        """Whatever differs between the two was not written by us."""
        for name, group in after.groups.items() if before.uid == after.uid else ():
            if name in before.groups and before.groups[name].replicas != group.replicas:
                self._writes.append((now_s, name, after.last_writer, group.replicas))

    def warnings(self, now_s: float) -> Iterator[str]:
        recent = [each for each in self._writes if now_s - each[0] < WINDOW_S]
        for name, (_, _, writer, replicas) in {each[1]: each for each in recent}.items():
            if (count := sum(each[1] == name for each in recent)) >= WRITES_OF_A_RIVAL:
                yield (
                    f"{writer or 'another writer'} competes for the replicas of {name}: it has set "
                    f"them {count} times in {duration(WINDOW_S)}, last to {replicas}; make it "
                    "ignore replicas and scaleStrategy"
                )
