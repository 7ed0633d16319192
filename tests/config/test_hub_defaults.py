"""A hub's defaults lie under the cluster's own policy, key by key."""

import pytest

from heliostat.config.hub_defaults import MAX_DEFAULTS_BYTES, check_defaults, read_defaults
from heliostat.config.loading import parse_config
from heliostat.config.parsing.document import Document
from heliostat.config.policy import with_policy
from heliostat.errors import InvalidInputError
from heliostat.model.optimize_for import TRADE_OFFS
from heliostat.model.policy_settings import hub_rate_warnings, with_hub_defaults
from heliostat.model.prices import prices_of, rates_of
from heliostat.wire.spec import read_spec, write_spec
from tests.config.manifests import MANIFEST, edited
from tests.support.values import node_type, spec_of

HUB = "hub:7464"
TYPES = (
    node_type("cpu", {"CPU": 4}),
    node_type("spot", {"CPU": 4}, labels={"ray.io/market-type": "spot"}),
    node_type("gpu", {"CPU": 4, "GPU": 1, "accelerator_type:H100": 1}),
)


def layered(own, hub):
    """As the autoscaler service gets it."""
    spec, _ = with_policy(spec_of(*TYPES), Document.parse(own, "own.yaml"))
    spec = with_hub_defaults(spec, read_defaults(hub, HUB)[0])
    received = read_spec(write_spec(spec))
    assert (received, received.settings) == (spec, spec.settings)
    return received


def prices(own, hub="{}"):
    per_host = prices_of(layered(own, hub)).per_host
    return [round(per_host[each.name], 6) for each in TYPES]


def settings(own, hub):
    return [(x.key, x.value, x.source, x.from_hub) for x in layered(own, hub).settings]


HUB_RATES = "rates: {cpu: 1, memory_gib: 0.5, accelerators: {H100: 10}, spot_discount: 0.5}"


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ("{}", [12, 6, 22]),
        ("rates: {cpu: 0}", [8, 4, 18]),
        ("rates: {cpu: null, accelerators: {h100: 3}}", [12, 6, 15]),
        ("rates: {spot_discount: 0.6}", [12, 4.8, 22]),
        ("prices: {gpu: 30}", [12, 6, 30]),
        # The card gives 0.2 for the host, and 6 for an H100.
        ("rates: {multiplier: 1}", [0.2, 0.1, 6.2]),
        ("rates: {multiplier: 150}", [30, 15, 930]),
        ("prices: {gpu: 3000}", [0.2, 0.1, 3000]),
        ("prices: {gpu: 2}", [0.2, 0.1, 2]),
    ],
)
def test_each_rate_comes_from_the_cluster_and_else_from_the_hub(own, expected):
    assert prices(own, HUB_RATES) == expected


def test_hubs_multiplier_prices_only_what_nobody_has_given():
    assert prices("rates: {cpu: 1}", "rates: {multiplier: 2}") == [4.128, 1.6512, 16.128]


@pytest.mark.parametrize(
    ("own", "hub", "model", "rate"),
    [
        ("A100: 1", "A100-80G: 2", "A100-80G", 1),
        ("A100-80G: 1", "A100: 2", "A100-80G", 1),
        ("A100-80G: 1", "A100: 2", "A100", 2),
        ("A100: 1", "A100-40G: 2", "A100", 1),
        ("unknown: 1", "RTX-4090: 2", "RTX-4090", 2),
        ("L4: 1", "H100: 2", "T4", 0.4),
    ],
)
def test_own_accelerator_rate_wins_over_a_closer_one_of_the_hub(own, hub, model, rate):
    spec = layered(*(f"rates: {{accelerators: {{{each}}}}}" for each in (own, hub)))
    assert rates_of(spec).of_accelerator(model) == rate


@pytest.mark.parametrize(
    ("own", "chosen"), [("{}", "cost"), ("optimize_for: balanced", "balanced")]
)
def test_own_optimize_for_wins_even_at_its_default(own, chosen):
    assert layered(own, "optimize_for: cost").trade_off == TRADE_OFFS[chosen]


def test_hubs_optimize_for_leaves_written_timeouts_in_force():
    own = "{capacity_deadline_s: 7, capacity_retry_s: 8, gang_deadline_s: 9}"
    spec = layered(own, "optimize_for: cost")
    assert spec.policy == layered(own, "{}").policy
    assert (spec.policy.capacity_deadline_s, spec.learns_idle_timeout("cpu")) == (7, False)


def test_settings_name_each_value_and_its_source():
    own = """
        close_busy_nodes: false
        node_grace_s: 60
        accelerator_wait_s: null
        spare: [{resources: {GPU: 1}, count: 2}]
        prices: {gpu: 2.5}
        rates: {spot_discount: 0.6, accelerators: {A100: 1}}
    """
    hub = "{optimize_for: speed, rates: {spot_discount: 0.1, accelerators: {A100-80G: 2, H100: 3}}}"
    assert settings(own, hub) == [
        ("accelerator_wait_s", "null", "own.yaml", False),
        ("close_busy_nodes", "false", "own.yaml", False),
        ("spare[0]", "2 x {1 GPU}", "own.yaml", False),
        ("prices.gpu", "2.5", "own.yaml", False),
        ("rates.accelerators.A100", "1", "own.yaml", False),
        ("rates.spot_discount", "0.6", "own.yaml", False),
        ("optimize_for", "speed", HUB, True),
        ("rates.accelerators.H100", "3", HUB, True),
        ("rates", "taken to be in the same currency as this cluster's prices", HUB, True),
    ]


def test_settings_say_why_the_hubs_rates_are_not_used():
    assert settings("rates: {multiplier: 150}", "rates: {cpu: 1}") == [
        ("rates.multiplier", "150", "own.yaml", False),
        ("rates", "not used, since this cluster sets rates.multiplier", HUB, True),
    ]


def test_dropped_defaults_leave_no_trace():
    spec = with_hub_defaults(layered("load_lag_s: 1", HUB_RATES), None)
    assert write_spec(spec) == write_spec(layered("load_lag_s: 1", "{}"))


@pytest.mark.parametrize(
    ("own", "hub", "words"),
    [
        ("prices: {gpu: 3000}", HUB_RATES, "are not used: this cluster's `prices` differ"),
        ("max_price_per_hour: 20", HUB_RATES, 'no node of node type "gpu" (22.00 an hour)'),
        ("max_price_per_hour: 20", "rates: {cpu: 0, memory_gib: 0}", "does not limit them"),
        ("max_price_per_hour: 30", HUB_RATES, None),
        ("{}", "rates: {cpu: 1.0e+9}", None),
    ],
)
def test_rates_that_do_not_suit_the_cluster_are_warned_of(own, hub, words):
    warnings = list(hub_rate_warnings(layered(own, hub)))
    assert [words in each and HUB in each for each in warnings] == [True] * bool(words)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("rates: {cpu: 1}\nover_maximum_deadline_s: 0", "line 2: over_maximum_deadline_s: a hub "),
        ("prices: {a: 1}", "put this key in a cluster's own policy"),
        ("optimise_for: cost", "did you mean 'optimize_for'"),
        ("rates: {cpus: 1}", "did you mean 'cpu'"),
        ("rates: {cpu: -1}", "rates.cpu"),
        ("rates: {accelerators: {l4: 1, L4: 2}}", "names the same model"),
        ("[rates]", "must be a mapping"),
        ("", "to have no defaults, write {}"),
        ("# rates: {cpu: 1}\n", "to have no defaults, write {}"),
        ("rates:\n", "to have no defaults, write {}"),
        pytest.param("#" * (MAX_DEFAULTS_BYTES + 1), "limit", id="too large"),
    ],
)
def test_hub_refuses_a_file_and_says_why(text, words):
    with pytest.raises(InvalidInputError, match=r"p\.yaml") as refusal:
        check_defaults(text, "p.yaml")
    assert words in str(refusal.value)


def test_cluster_applies_only_the_keys_that_it_may_and_names_the_others():
    text = "{over_maximum_deadline_s: 0, 7: x, optimize_for: cost, rates: {cpu: 1, disk: 2}}"
    defaults, warning = read_defaults(text, HUB)
    assert defaults == read_defaults("{optimize_for: cost, rates: {cpu: 1}}", HUB)[0]
    assert "not applied: 'over_maximum_deadline_s', 7, 'rates.disk'" in warning


def test_source_of_a_setting_in_a_manifest_is_its_annotation():
    note = "  namespace: team\n  annotations: {heliostat/policy: 'optimize_for: cost'}"
    [setting] = parse_config(edited(("  namespace: team", note)), "m.yaml").spec.settings
    assert setting.source == "m.yaml, line 6: metadata.annotations.heliostat/policy"


@pytest.mark.parametrize(
    ("marks", "owner"),
    [
        ("ownerReferences: [{kind: Other, name: x}, {kind: RayJob, name: j}]", ("RayJob", "j")),
        (
            "labels: {ray.io/originated-from-crd: RayService, ray.io/originated-from-cr-name: s}",
            ("RayService", "s"),
        ),
        ("ownerReferences: [{kind: AppWrapper, name: x}, 7]", ("", "")),
    ],
)
def test_raycluster_gives_its_uid_and_its_owner(marks, owner):
    text = edited(("  namespace: team", f"  namespace: team\n  uid: u-1\n  {marks}"))
    spec = read_spec(write_spec(parse_config(text, "m.yaml").spec))
    assert (spec.uid, (spec.owner_kind, spec.owner_name)) == ("u-1", owner)
    assert parse_config(MANIFEST, "m.yaml").spec.uid == ""
