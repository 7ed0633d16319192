"""The one table of legal moves between instance states.

Rules for changing it:
- A machine on which Ray may be running reaches DELETING only through STOPPED, unless it is the
  provider that reports the deletion. That is what keeps work safe. The one exception is an
  eviction, for which the operator has to set a deadline.
- Any state can be left for GONE, because the provider is the truth.
- `docs/architecture.md` repeats the table, and a test holds the two together.
"""

from collections.abc import Mapping

from heliostat.model.fleet import InstanceState as S

FIRST: Mapping[S, str] = {
    S.QUEUED: "a plan asks for it",
    S.REQUESTED: "the provider has a launch that we have no record of",
    S.STARTING: "the provider has a machine that we have no record of",
}

_BY_PROVIDER = {
    S.DELETING: "the provider reports that it is being deleted",
    S.GONE: "the provider no longer has it",
}
_NODE_APPEARS = {
    S.RUNNING: "Ray lists its node as alive",
    S.DRAINING: "Ray lists its node as draining",
}
_NODE_ENDS = {S.STOPPED: "Ray lists its node as dead, or the provider says that Ray has exited"}
_NODE_VANISHES = {S.MISSING: "Ray no longer lists its node"}

MOVES: Mapping[S, Mapping[S, str]] = {
    S.QUEUED: {
        S.REQUESTED: "the provider's target covers it",
        S.STARTING: "a machine appears for it",
        S.DELETING: "a plan cancels it",
        S.GONE: "the provider refuses it, or the limits leave no room for it",
    },
    S.REQUESTED: {
        S.STARTING: "a machine appears for it",
        S.DELETING: "a plan cancels it, or no machine comes within the start timeout",
        S.GONE: "the provider's target no longer covers it",
    },
    S.STARTING: {
        **_NODE_APPEARS,
        **_BY_PROVIDER,
        S.LOST: "we did not launch it, and no node joins within the start timeout",
        S.STOPPED: "Ray ends on it, or we launched it and no node joins within the start timeout",
        S.DELETING: "a plan cancels it before anything runs on it, or it is being deleted",
    },
    S.RUNNING: {
        **_NODE_ENDS,
        **_NODE_VANISHES,
        **_BY_PROVIDER,
        S.DRAIN_REQUESTED: "a plan removes it, or it is retired as unsound, outdated or surplus",
        S.DRAINING: "someone else drains its node",
    },
    S.MISSING: {
        **_NODE_APPEARS,
        **_NODE_ENDS,
        **_BY_PROVIDER,
        S.LOST: "its node stays away for longer than the grace period",
    },
    S.LOST: {**_NODE_APPEARS, **_NODE_ENDS, **_BY_PROVIDER},
    S.DRAIN_REQUESTED: {
        **_NODE_ENDS,
        **_NODE_VANISHES,
        **_BY_PROVIDER,
        S.RUNNING: "Ray refuses the drain or does not answer",
        S.DRAINING: "Ray accepts the drain",
    },
    S.DRAINING: {
        **_NODE_ENDS,
        **_NODE_VANISHES,
        **_BY_PROVIDER,
        S.DELETING: "the provider reports that it is being deleted, or its eviction falls due",
        S.RUNNING: "its node goes on taking work, or Ray is started on it again",
    },
    S.STOPPED: {
        **_NODE_APPEARS,
        **_BY_PROVIDER,
        S.STARTING: "another host of its replica stays, so Ray is started on it again",
        S.DELETING: "a fresh snapshot shows no live node on its replica, and any grace has passed",
    },
    S.DELETING: {
        **_NODE_APPEARS,
        S.REQUESTED: "a provider that cannot cancel launches had already accepted it",
        S.STARTING: "it starts before the provider has taken the cancellation",
        S.GONE: "the provider no longer has it",
    },
    S.GONE: {},
}
