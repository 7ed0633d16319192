"""Puts what has been learnt about a node type into words, for `heliostat why`."""

from collections.abc import Iterator

from heliostat.model.reason import counted, duration
from heliostat.model.spec import ClusterSpec
from heliostat.planner.disruption.warm_pool import WarmPool
from heliostat.planner.history.history import History


def describe_learnt(spec: ClusterSpec, history: History, name: str) -> Iterator[str]:
    known = history.of(name)
    if not known.boots_s:
        return
    boots = counted(len(known.boots_s), "boot")
    yield f"{name} takes {duration(known.boot_s)} to boot, by its last {boots}"
    if spec.learns_idle_timeout(name):
        level = max(known.gaps.most_since(0), 1)
        timeout = WarmPool(spec, history, name).timeout(level)
        yield (
            f"{name} keeps as many nodes as the work needed in the last "
            f"{duration(timeout.seconds)}, at a size of {counted(level, 'node')}: "
            f"{timeout.evidence}"
        )
    elif not spec.traits.removes_by_count:
        yield (
            f"{name} keeps an idle node for {duration(spec.idle_timeout_of(name))}, as the config "
            "says; with optimize_for in the policy, that time is learnt"
        )
