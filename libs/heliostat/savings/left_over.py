"""Detached actors and placement groups whose job has ended, and the nodes that only they keep.

There is no least age, since the end of the job says enough. But an actor that others still call is
a service and not a leftover, and so is a group that other jobs use. Where Ray's records cannot rule
that out, the advice says so and never shares a command with what is surely forgotten.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.holders import CALLED_LATELY_S, Holder, HolderKind, only_left_overs_hold
from heliostat.model.reason import Code, counted
from heliostat.model.resources import DEVICE_RESOURCES
from heliostat.planner.explain.holders import describe_holder, name_holder
from heliostat.savings import steps
from heliostat.savings.bill import Bill
from heliostat.savings.inputs import SavingsInputs
from heliostat.savings.saving import MAX_EVIDENCE, Kind, Saving, Step, first_few, nodes_in_words


def left_over(inputs: SavingsInputs, bill: Bill) -> Iterator[Saving]:
    """The sure ones claim their nodes first, so a doubt about one thing casts none on another."""
    sure = _forgotten(inputs, lambda x: _is_in_use(x, inputs.now_s) or bool(x.last_call_doubt))
    likely = _forgotten(inputs, lambda x: _is_in_use(x, inputs.now_s))
    ended: set[Hashable] = set()
    for forgotten in [sure] if sure == likely else [sure, likely]:
        for gone, held, all_to_end in _to_free(inputs, bill, forgotten):
            # A group on several nodes, or a job's owners, can be part of both kinds of advice.
            to_end = [x for x in all_to_end if forgotten is sure or _identity(x) not in ended]
            if not to_end:
                continue
            ended.update(_identity(each) for each in to_end if _identity(each) in sure)
            unsure = [each for each in to_end if _identity(each) not in sure]
            here = {_identity(each) for each, _ in held}
            described = [(each, node.total) for each, node in held]
            described += [(each, {}) for each in to_end if _identity(each) not in here]
            evidence = (describe_holder(each, inputs.now_s, size) for each, size in described)
            summary = f"{_subject(to_end)} {nodes_in_words(gone)}"
            sure_ones = (each for each in to_end if _identity(each) in sure)
            yield Saving(
                Kind.LEFT_OVER,
                f"{summary}, but {_who(unsure, to_end)}may still be in use" if unsure else summary,
                bill.claim(gone),
                (*first_few(evidence, len(described)), *_doubts(inputs, unsure)),
                (
                    *steps.end_holders(inputs, sure_ones, "If nobody needs this any more, end it"),
                    *_check_and_end(inputs, unsure),
                    *steps.let_nodes_go(inputs, gone),
                ),
                in_doubt=bool(unsure),
            )


def beside_other_work(inputs: SavingsInputs, savings: Iterable[Saving]) -> list[str]:
    """Notes on forgotten holders of accelerators. Their nodes stay, so they have no amount."""
    going = {key for x in savings if x.kind is Kind.LEFT_OVER for key in x.money.instance_ids}
    staying = {x.node.id: x for x in inputs.nodes.values() if x.node and x.id not in going}
    forgotten = _forgotten(inputs, lambda x: _is_in_use(x, inputs.now_s))
    found = [
        each
        for each in inputs.left_over
        if each.node_id in staying and _identity(each) in forgotten
        if not (each.placement_group_id or DEVICE_RESOURCES.isdisjoint(each.resources))
    ]
    found.sort(key=lambda x: -sum(x.resources.get(name, 0) for name in DEVICE_RESOURCES))
    notes = [
        f"a left-over keeps accelerators from other work on {node.id}, although ending it would "
        f"not remove that node now: {describe_holder(each, inputs.now_s, node.total)}"
        + (f"; it may be in use: {each.last_call_doubt}" if each.last_call_doubt else "")
        for each in found[:MAX_EVIDENCE]
        for node in [staying[each.node_id]]
    ]
    if more := len(found) - len(notes):
        notes.append(f"accelerators are also kept by {counted(more, 'other left-over')}")
    return notes


def _to_free(
    inputs: SavingsInputs, bill: Bill, forgotten: set[Hashable]
) -> Iterator[tuple[list[ClusterNode], list[tuple[Holder, ClusterNode]], list[Holder]]]:
    """For each saving: the nodes that would go, what holds them now, and what has to be ended."""
    detached: defaultdict[str, list[Holder]] = defaultdict(list)
    for each in filter(_can_be_ended, inputs.left_over):
        if _identity(each) in forgotten:
            detached[_job(each)].append(each)

    def is_kept_only_by_them(node: ClusterNode) -> bool:
        holders = inputs.holders_of(node)
        can_end = all(_identity(x) in forgotten and _job(x) in detached for x in holders)
        return can_end and only_left_overs_hold(node.used, holders)

    # Ray calls a node idle while an actor waits in its queue.
    idle = (x for (_, code), x in inputs.idle_for.items() if code == Code.NEEDED_BY_JOB)
    emptied = list(filter(is_kept_only_by_them, chain(inputs.busy_workers, *idle)))
    going = bill.would_go(emptied)
    units = {bill.unit_of(inputs.nodes[key]) for key in going}
    for nodes in _linked(inputs, bill, [each for each in emptied if bill.unit_of(each) in units]):
        gone = [each for node in nodes for each in going.get(node.id, ())]
        held = [(each, node) for node in nodes for each in inputs.holders_of(node)]
        to_end = [each for each, _ in held if _can_be_ended(each)]
        # What is not detached itself ends with its group, or with a detached actor of its job.
        owned = (x for x, _ in held if not (_can_be_ended(x) or x.placement_group_id))
        owners = (x for job in sorted(set(map(_job, owned))) for x in detached[job])
        to_end += [each for each in owners if each.kind is HolderKind.ACTOR]
        yield gone, held, list({_identity(each): each for each in to_end}.values())


def _doubts(inputs: SavingsInputs, unsure: Sequence[Holder]) -> tuple[str, ...]:
    """The doubt can also be about what would end with them."""
    if not unsure:
        return ()
    ids, jobs = set(map(_identity, unsure)), set(map(_job, unsure))
    lines = {
        _identity(x): f"{name_holder(x)} may be in use: {x.last_call_doubt}"
        for x in inputs.left_over
        if x.last_call_doubt
        and (
            _identity(x) in ids
            or x.placement_group_id in ids
            or (not x.detached and _job(x) in jobs)
        )
    }
    return first_few(lines.values(), len(lines))


def _check_and_end(inputs: SavingsInputs, unsure: Sequence[Holder]) -> Iterator[Step]:
    """The first few get a command each, since the check can come out differently for each."""
    for each in unsure[:MAX_EVIDENCE]:
        purpose = f"Check first that nothing uses {name_holder(each)}, and only then end it"
        yield from steps.end_holders(inputs, [each], purpose)
    purpose = "Check first that nothing uses the others, and only then end them"
    yield from steps.end_holders(inputs, unsure[MAX_EVIDENCE:], purpose)


def _who(unsure: Sequence[Holder], to_end: Sequence[Holder]) -> str:
    return "" if len(unsure) == len(to_end) else f"{len(unsure):,} of them "


def _forgotten(inputs: SavingsInputs, is_in_use: Callable[[Holder], bool]) -> set[Hashable]:
    """The left-overs that can be ended without ending anything that is in use."""
    in_use = list(filter(is_in_use, inputs.left_over))
    used = set(map(_identity, in_use))
    active_jobs = {_job(each) for each in in_use if each.kind is not HolderKind.PLACEMENT_GROUP}
    groups = {each.placement_group_id for each in in_use} - {""}
    # Ray does not say who owns what is not detached, so it could be any detached actor of the job.
    unknown_owner = {_job(each) for each in in_use if not each.detached}

    def is_forgotten(each: Holder) -> bool:
        if _identity(each) in used or each.id in groups:
            return False
        return _job(each) not in (unknown_owner if each.detached else active_jobs)

    return {_identity(each) for each in inputs.left_over if is_forgotten(each)}


def _is_in_use(holder: Holder, now_s: float) -> bool:
    if holder.kind is HolderKind.TASK:
        return True
    end_s = holder.job.end_s if holder.job and holder.job.end_s else 0.0
    return (holder.last_call_s or 0.0) > max(end_s, now_s - CALLED_LATELY_S)


def _linked(
    inputs: SavingsInputs, bill: Bill, nodes: Sequence[ClusterNode]
) -> Iterator[list[ClusterNode]]:
    """Nodes share one saving if they hold what one job has left, or can only go together."""
    by_link: defaultdict[Hashable, list[ClusterNode]] = defaultdict(list)
    links = {x.id: [(bill.unit_of(x),), *map(_job, inputs.holders_of(x))] for x in nodes}
    for node in nodes:
        for link in links[node.id]:
            by_link[link].append(node)
    for first in nodes:
        found, waiting = [], [first]
        while waiting:
            if (node := waiting.pop()).id in links:
                found.append(node)
                waiting += [x for link in links.pop(node.id) for x in by_link.pop(link, ())]
        if found:
            yield sorted(found, key=lambda each: each.id)


def _subject(holders: Sequence[Holder]) -> str:
    if len(holders) == 1:
        name = name_holder(holders[0])
        return f"{name[0].upper()}{name[1:]} has outlived its job, and keeps"
    actors = sum(each.kind is HolderKind.ACTOR for each in holders)
    counts = (actors, "detached actor"), (len(holders) - actors, "detached placement group")
    jobs = "job" if len(set(map(_job, holders))) == 1 else "jobs"
    what = " and ".join(counted(*each) for each in counts if each[0])
    return f"{what} have outlived their {jobs}, and keep"


def _can_be_ended(holder: Holder) -> bool:
    return holder.detached and bool(holder.id or holder.name)


def _identity(holder: Holder) -> Hashable:
    """A placement group is one thing, although it has a holder on each of its nodes."""
    return holder.id or (_job(holder), holder.node_id, holder.kind, holder.name, holder.class_name)


def _job(holder: Holder) -> str:
    return holder.job.id if holder.job else ""
