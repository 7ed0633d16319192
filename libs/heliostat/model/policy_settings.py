"""Says which settings are in force, and whether the cluster's policy or a hub gave each one."""

import math
from collections.abc import Iterator
from dataclasses import fields, replace

from heliostat.model.prices import OTHER_CURRENCY, differs_in_currency_from_hub, prices_of, rates_of
from heliostat.model.rate_card import Rates, closest_key
from heliostat.model.reason import counted, type_named
from heliostat.model.spec import ClusterSpec, HubDefaults, Policy, PolicySetting

_MAX_NAMED = 5
_TO_IGNORE_THE_HUB = "`rates: {multiplier: 1}` in this cluster's policy turns the hub's rates off"


def own_settings(spec: ClusterSpec, source: str) -> tuple[PolicySetting, ...]:
    """Those that are not at their defaults, and all that take the place of a hub's."""
    policy = spec.policy
    values = {
        each.name: _in_words(getattr(policy, each.name))
        for each in fields(Policy)
        if each.name not in ("spare", "rates") and getattr(policy, each.name) != each.default
    }
    for n, (bundle, count) in enumerate(each.request for each in policy.spare):
        values[f"spare[{n}]"] = f"{count} x {bundle}"
    for name, each in spec.node_types.items():
        if each.price_per_hour is not None:
            values[f"prices.{name}"] = _in_words(each.price_per_hour)
    # A file's name can hold half a character, which protobuf would refuse.
    source = source.encode(errors="backslashreplace").decode()
    return tuple(PolicySetting(*each, source) for each in (values | _listed(policy.rates)).items())


def with_hub_defaults(spec: ClusterSpec, defaults: HubDefaults | None) -> ClusterSpec:
    """`defaults` take the place of any that `spec` has."""
    if defaults is None and spec.hub_defaults is None:
        return spec
    spec = replace(spec, hub_defaults=defaults)
    settings = [each for each in spec.settings if not each.from_hub]
    if defaults is not None:
        given = _from_hub(spec, defaults)
        settings += (PolicySetting(*each, defaults.hub_address, from_hub=True) for each in given)
    return replace(spec, settings=tuple(settings))


def hub_that_sets_prices(spec: ClusterSpec) -> str:
    """Its address, if its rates change the price of a node type that can be launched."""
    return spec.hub_defaults.hub_address if spec.hub_defaults and _priced_by_hub(spec) else ""


def hub_rate_warnings(spec: ClusterSpec) -> Iterator[str]:
    if spec.hub_defaults is None:
        return
    rates = f"the default rates of the hub at {spec.hub_defaults.hub_address}"
    if spec.policy.rates.multiplier is None and differs_in_currency_from_hub(spec):
        yield (
            f"{rates} are not used: this cluster's `prices` differ from them by more than "
            f"{OTHER_CURRENCY} times, as another currency would; set `rates.multiplier` in this "
            "cluster's policy to say what its other node types cost"
        )
    if (cap := spec.policy.max_price_per_hour) is None:
        return
    too_expensive, free = [], []
    for name, (own, price) in _priced_by_hub(spec).items():
        if own <= cap < price:
            too_expensive.append(f"{type_named(name)} ({price:,.2f} an hour)")
        elif price * spec.node_types[name].max_workers < 0.01 <= own:
            free.append(type_named(name))
    if too_expensive:
        yield (
            f"by {rates}, max_price_per_hour of {cap:,.2f} allows no node of "
            f"{_some(too_expensive)}, so work that needs one waits; raise the limit or correct "
            f"the rates ({_TO_IGNORE_THE_HUB})"
        )
    if free:
        yield (
            f"by {rates}, nodes of {_some(free)} cost nothing, so max_price_per_hour does not "
            f"limit them; correct the rates ({_TO_IGNORE_THE_HUB})"
        )


def _from_hub(spec: ClusterSpec, defaults: HubDefaults) -> Iterator[tuple[str, str]]:
    own, hub = spec.policy.rates, defaults.rates
    if defaults.optimize_for and not spec.policy.optimize_for:
        yield "optimize_for", defaults.optimize_for
    rates = rates_of(spec)
    uncovered = {
        model: rate
        for model, rate in rates.hub_accelerators.items()
        if not closest_key(model, own.accelerators)
    }
    written = _listed(own)
    in_force = _listed(replace(rates, accelerators=uncovered))
    yield from (each for each in in_force.items() if each[0] not in written)
    if hub.is_the_card:
        return
    if own.multiplier is not None:
        yield "rates", "not used, since this cluster sets rates.multiplier"
    elif differs_in_currency_from_hub(spec):
        yield "rates", "not used, since this cluster's prices seem to be in another currency"
    elif any(each.price_per_hour for each in spec.node_types.values()):
        yield "rates", "taken to be in the same currency as this cluster's prices"


def _priced_by_hub(spec: ClusterSpec) -> dict[str, tuple[float, float]]:
    """By node type: what a replica costs without the hub's rates, and with them."""
    own, prices = prices_of(spec.without_hub).per_host, prices_of(spec).per_host
    return {
        name: (own[name] * each.hosts_per_replica, prices[name] * each.hosts_per_replica)
        for name, each in spec.node_types.items()
        if each.max_workers and own[name] != prices[name]
    }


def _listed(rates: Rates) -> dict[str, str]:
    values = {
        "cpu": rates.cpu,
        "memory_gib": rates.memory_gib,
        **{f"accelerators.{model}": rate for model, rate in rates.accelerators.items()},
        "spot_discount": rates.spot_discount,
        "multiplier": rates.multiplier,
    }
    return {f"rates.{key}": _in_words(x) for key, x in values.items() if x is not None}


def _in_words(value: object) -> str:
    """As a policy file writes it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return "null" if value == math.inf else f"{value:.12g}"
    return str(value)


def _some(names: list[str]) -> str:
    more = len(names[_MAX_NAMED:])
    return ", ".join(names[:_MAX_NAMED]) + (f" and {counted(more, 'other')}" if more else "")
