"""Puts what has been learnt about a node type into words, for `heliostat why`."""

from collections.abc import Iterator

from heliostat.model.reason import counted, duration, type_named
from heliostat.model.spec import ClusterSpec
from heliostat.planner.disruption.warm_pool import WarmPool
from heliostat.planner.history.history import History
from heliostat.planner.history.node_type import SHORTEST_BOOT_S


def describe_learnt(spec: ClusterSpec, history: History, name: str) -> Iterator[str]:
    known = history.of(name)
    if not known.boots_s:
        return
    boots = f"{len(known.boots_s)} boots" if known.boots_s[1:] else "boot"
    # Heliostat never counts on a shorter boot than this.
    takes = f"{'at most ' * (known.boot_s == SHORTEST_BOOT_S)}{duration(known.boot_s)}"
    yield f"{type_named(name)} takes {takes} to boot, going by its last {boots}"
    if spec.learns_idle_timeout(name):
        level = max(known.gaps.most_since(0), 1)
        timeout = WarmPool(spec, history, name).timeout(level)
        yield (
            f"{type_named(name)} has an idle timeout of {duration(timeout.seconds)} when it has "
            f"{counted(level, 'node')}: {timeout.evidence}"
        )
    elif not spec.traits.removes_by_count:
        yield (
            f"{type_named(name)} has an idle timeout of {duration(spec.idle_timeout_of(name))}, "
            "from the config; set optimize_for in the policy to have Heliostat learn it"
        )
