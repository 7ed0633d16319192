"""Gives each row of a hub's cost report a name that no other row has."""

from collections import Counter
from collections.abc import Sequence

from heliostat.api.telemetry.v1.cluster_info_pb2 import ClusterInfo
from heliostat.cost.groups import GroupBy

_UID_CHARS = 8


def spellings(by: GroupBy, name: str, namespace: str, cluster: ClusterInfo | None) -> list[str]:
    """From the shortest to the most exact."""
    in_namespace = f"{namespace}/{name}" if namespace else name
    if cluster is None:
        return [name, in_namespace]
    if by is GroupBy.CLUSTER:
        ends = [cluster.uid[:_UID_CHARS], cluster.uid]
    else:
        ends = [cluster.name, f"{cluster.name}, {cluster.uid[:_UID_CHARS]}"]
    return [name, in_namespace, *(f"{in_namespace} ({each})" for each in ends)]


def distinct(rows: Sequence[Sequence[str]]) -> list[str]:
    """For each row the first of its spellings that is not another's too, or else a number."""
    names = [each[0] for each in rows]
    for level in range(1, max(map(len, rows), default=0)):
        uses = Counter(names)
        names = [
            each[level] if uses[name] > 1 and level < len(each) else name
            for name, each in zip(names, rows, strict=True)
        ]
    taken, last = set(names), dict[str, int]()
    for index, name in enumerate(names):
        if name in last:
            while names[index] in taken:
                last[name] += 1
                names[index] = f"{name} #{last[name]}"
            taken.add(names[index])
        last.setdefault(name, 1)
    return names
