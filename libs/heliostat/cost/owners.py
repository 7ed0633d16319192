"""Charges what is held on each node to the jobs that hold it.

The node's own report says how much is held, twice a second. The state service's list of holders
says by whom, and is older. So no job is charged for more than it was seen to hold, nor all jobs
together for more than the node reports. What is left over has no owner.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from heliostat.cost.accounts import Account, Activity, Amount, Amounts, Machines
from heliostat.cost.resource_prices import PriceSplit
from heliostat.model.cluster_view import ClusterView
from heliostat.model.holders import Owner, OwnerUsage, UsageByNode
from heliostat.model.resources import DEVICE_RESOURCES, UNIT, Resources

KeyT = TypeVar("KeyT")

_LEAST_WEIGHT = 0.01
_JOB_ID_DIGITS = 8
_CLUSTER_ID_DIGITS = 8


class OwnerAccount(NamedTuple):
    node_type: str
    activity: Activity
    """The account of the node type that this is a part of: `BUSY` or `HEAD`."""
    estimated: bool
    job: str = ""
    """Empty if it is not known. A Serve app whose job is not known stands in for that job."""
    ray_cluster: str = ""
    """Set for a job that has only Ray's id as its name, since each Ray cluster uses those anew."""
    team: str = ""
    app: str = ""

    @property
    def account(self) -> Account:
        return Account(self.node_type, self.activity, self.estimated)


class Charge(NamedTuple):
    host_seconds: float = 0.0
    money: float = 0.0
    sampled_money: float = 0.0
    """The part of `money` that is for tasks, of which Heliostat sees only samples."""
    cpu_seconds: float = 0.0
    gpu_seconds: float = 0.0
    """Of accelerators of any kind."""
    unused_seconds: float = 0.0
    unused_money: float = 0.0
    """The owner's share of the unused room on its workers. It is a part of the idle cost."""

    def plus(self, other: "Charge", times: float = 1.0) -> "Charge":
        return Charge(
            self.host_seconds + other.host_seconds * times,
            self.money + other.money * times,
            self.sampled_money + other.sampled_money * times,
            self.cpu_seconds + other.cpu_seconds * times,
            self.gpu_seconds + other.gpu_seconds * times,
            self.unused_seconds + other.unused_seconds * times,
            self.unused_money + other.unused_money * times,
        )

    def parts(self, account: Account) -> Iterator[tuple[Account, Amount]]:
        """What it takes of the ledger's accounts, given the one for what is held."""
        yield account, Amount(self.host_seconds, self.money)
        unused = Account(account.node_type, Activity.IDLE_UNUSED, account.estimated)
        yield unused, Amount(self.unused_seconds, self.unused_money)


Charges = Mapping[OwnerAccount, Charge]


def add_to(sums: dict[KeyT, Charge], key: KeyT, charge: Charge, times: float = 1.0) -> None:
    known = sums.get(key)
    sums[key] = charge if known is None and times == 1 else (known or Charge()).plus(charge, times)


class _Claim(NamedTuple):
    owner: Owner | None
    is_sampled: bool
    held: dict[str, int]


def charges_each_second(
    view: ClusterView, machines: Iterable[Machines], usage: UsageByNode
) -> Iterator[tuple[OwnerAccount, Charge]]:
    """What one second of the held resources costs, node by node."""
    for account, price, _, split, nodes in machines:
        if split is None:
            continue
        for node in nodes:
            held, seen = split.held(split.free_on(node)), usage.get(node.id, ())
            charges = list(_charges(split, held, seen, price / 3600))
            if account.activity is Activity.BUSY:
                charges += _unused_room(split, charges, seen, price / 3600)
            for owner, charge in charges:
                yield OwnerAccount(*account, *(_names(owner, view) if owner else ())), charge


def within(charges: Charges, amounts: Amounts) -> Charges:
    """Charges of an earlier moment, scaled down wherever they add up to more than `amounts`."""
    factors: dict[Account, float] = {}
    for account, parts in taken_by(charges).items():
        pairs = zip(parts, amounts.get(account, Amount()), strict=True)
        factors[account] = min([1.0, *(whole / part for part, whole in pairs if part)])
    scaled = {}
    for key, charge in charges.items():
        held, unused = (factors[account] for account, _ in charge.parts(key.account))
        scaled[key] = (
            Charge()
            .plus(charge, held)
            ._replace(
                unused_seconds=charge.unused_seconds * unused,
                unused_money=charge.unused_money * unused,
            )
        )
    return {key: charge for key, charge in scaled.items() if any(charge)}


def taken_by(charges: Charges) -> dict[Account, Amount]:
    """How much of each of the ledger's accounts the charges take together."""
    by_account: dict[Account, Charge] = {}
    for key, charge in charges.items():
        add_to(by_account, key.account, charge)
    taken: dict[Account, Amount] = {}
    for held, charge in by_account.items():
        for account, amount in charge.parts(held):
            taken[account] = taken.get(account, Amount()).plus(amount)
    return taken


def _names(owner: Owner, view: ClusterView) -> tuple[str, str, str, str]:
    job = owner.job or (owner.app and f"(Serve app {owner.app})")
    is_id = len(job) == _JOB_ID_DIGITS and not job.strip("0123456789abcdef")
    ray_cluster = view.snapshot.cluster_id[:_CLUSTER_ID_DIGITS] if is_id else ""
    return job, ray_cluster, owner.team or view.spec.team, owner.app


def _charges(
    split: PriceSplit, held: Resources, seen: tuple[OwnerUsage, ...], price: float
) -> Iterator[tuple[Owner | None, Charge]]:
    claims = [each for each in _claims(held, seen) if any(each.held.values())]
    parts = [split.parts(each.held) for each in claims]
    # Memory that goes with CPUs can make the claims add up to more than the node's own part.
    worth = {
        name: split.shares[name] * part / sum(each[name] for each in parts)
        for name, part in split.parts(held).items()
        if part
    }
    for (owner, is_sampled, own), own_parts in zip(claims, parts, strict=True):
        share = sum(each * own_parts[name] for name, each in worth.items())
        money = share * price
        devices = sum(units for name, units in own.items() if name in DEVICE_RESOURCES)
        cpus = own.get("CPU", 0)
        yield owner, Charge(share, money, money * is_sampled, cpus / UNIT, devices / UNIT)


def _unused_room(
    split: PriceSplit,
    charges: list[tuple[Owner | None, Charge]],
    seen: tuple[OwnerUsage, ...],
    price: float,
) -> list[tuple[Owner | None, Charge]]:
    """The rest of a worker, split among those who keep it in proportion to what they hold.

    An actor that reserves nothing keeps its node too. It counts as the one CPU that Ray needs in
    order to place it.
    """
    weights = [(owner, charge.host_seconds) for owner, charge in charges]
    if (unused := round(1 - sum(weight for _, weight in weights), 12)) <= 0:
        return []
    for each in seen:
        if not (each.reserved or each.tasks):
            weights.append((each.owner, split.share_of({"CPU": UNIT}) or _LEAST_WEIGHT))
    whole = sum(weight for _, weight in weights)
    shares = ((owner, unused * weight / whole) for owner, weight in weights if owner and weight)
    return [(owner, Charge(unused_seconds=x, unused_money=x * price)) for owner, x in shares]


def _claims(held: Resources, seen: tuple[OwnerUsage, ...]) -> Iterator[_Claim]:
    """Divide `held`. Actors and placement groups come first, since they change less than tasks.

    The CPUs of tasks that may be blocked in `ray.get` come last. Such a task keeps all else.
    """
    left = dict(held)
    reserved = _take(left, [dict(x.reserved) for x in seen])
    asked = [dict(x.tasks) for x in seen]
    for amounts, usage in zip(asked, seen, strict=True):
        if usage.parent_task_cpus:
            amounts["CPU"] = max(amounts.get("CPU", 0) - usage.parent_task_cpus, 0)
    tasks = _take(left, asked)
    parents = _take(left, [{"CPU": x.parent_task_cpus} for x in seen])
    for usage, own in zip(seen, reserved, strict=True):
        yield _Claim(usage.owner, False, own)
    for usage, own, more in zip(seen, tasks, parents, strict=True):
        yield _Claim(usage.owner, True, own | {x: own.get(x, 0) + more[x] for x in more})
    yield _Claim(None, False, left)


def _take(left: dict[str, int], asked: list[dict[str, int]]) -> list[dict[str, int]]:
    """Take from `left` what each asks for, or the same part of it if there is too little."""
    taken: list[dict[str, int]] = [{} for _ in asked]
    for name, units in left.items():
        if wanted := sum(amounts.get(name, 0) for amounts in asked):
            for own, amounts in zip(taken, asked, strict=True):
                if amount := amounts.get(name):
                    own[name] = min(amount, amount * units // wanted)
                    left[name] -= own[name]
    return taken
