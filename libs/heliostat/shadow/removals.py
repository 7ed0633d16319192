"""Pairs the removals that we want with those that Ray makes, instance by instance."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from heliostat.model.reason import Code, Reason, duration
from heliostat.shadow.values import PATIENCE_S, Round, ShadowFinding


class Intent(NamedTuple):
    why: str
    since_s: float
    told: bool = False


Intents = Mapping[str, Intent]


def settle(
    intents: Intents, before: Round, now: Round
) -> tuple[Intents, list[ShadowFinding], float]:
    """Also returns what the nodes that we would have kept add to our cost."""
    wanted = {
        each.instance_id: each.reason.message
        for each in now.plan.removals
        # Until it has a machine, a launch has no id by which to follow it.
        if each.instance_id in now.workers and now.workers[each.instance_id].has_machine
    }
    findings = []
    following = {k: intents.get(k) or Intent(why, now.time_s) for k, why in wanted.items()}
    for key, intent in intents.items():
        if intent.told:
            continue
        hosts, waited_s = {before.workers[key].node_type: -1}, now.time_s - intent.since_s
        if _has_left(key, now):
            findings.append(ShadowFinding(intent.since_s, None, hosts, hosts, 0.0, waited_s, key))
        elif key not in wanted or waited_s >= PATIENCE_S:
            outcome = (
                "has kept it for {}" if key in wanted else "kept it, and {} later it was needed"
            )
            message = f"Heliostat would have removed {key} ({intent.why}); Ray "
            reason = Reason(Code.WOULD_REMOVE, message + outcome.format(duration(waited_s)))
            price = -now.price_of_worker(key)
            findings.append(ShadowFinding(intent.since_s, reason, hosts, {}, price, None, key))
            if key in wanted:
                following[key] = intent._replace(told=True)
    unwanted = list(_removed_by_ray_alone(intents, before, now))
    findings += (finding for finding, _ in unwanted)
    return following, findings, sum(cost for _, cost in unwanted)


def _has_left(instance_id: str, now: Round) -> bool:
    has_ended = instance_id in now.nodes and instance_id not in now.live
    return has_ended or instance_id not in now.workers


def _removed_by_ray_alone(
    intents: Intents, before: Round, now: Round
) -> Iterator[tuple[ShadowFinding, float]]:
    """The end of a busy node cannot be told from a crash or a pre-emption, so it is left out."""
    if before.live.keys() <= now.live.keys():
        return
    for key, name, why, until_s in before.plan.kept:
        node = before.live.get(key)
        if node is None or node.idle_since_s is None or key in intents or not _has_left(key, now):
            continue
        hosts, price, early_s = {name: -1}, before.price_of_worker(key), 0.0
        if until_s is not None:
            early_s = max(until_s - now.time_s, 0)
            if early_s < PATIENCE_S:
                yield ShadowFinding(now.time_s, None, hosts, hosts, 0.0, -early_s, key), 0.0
                continue
        message = f"Ray removed {key}; Heliostat would have kept it ({why.message})"
        reason = Reason(Code.WOULD_KEEP, message)
        yield ShadowFinding(now.time_s, reason, {}, hosts, price, None, key), price * early_s / 3600
