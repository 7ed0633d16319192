"""The model provider, with no autoscaler."""

from statistics import fmean

import pytest

from heliostat.errors import StaleError
from heliostat.model.provider import Change, GroupChange, Phase, WaitReason
from heliostat_sim.cloud.boot_schedule import BootSchedule
from heliostat_sim.cloud.supply import Supply
from heliostat_sim.engine import Simulation
from heliostat_sim.random_streams import Span
from heliostat_sim.results import measure
from tests.support.values import fixed, node_type, spec_of

SLICE = node_type("slice", {"TPU": 4}, hosts_per_replica=2, first_host={"lead": 1})
SPEC = spec_of(node_type("a", {"CPU": 8}, price=3600), SLICE)


def cloud(seed=0, **supply):
    simulation = Simulation(SPEC, None, default_supply=Supply(**supply), seed=seed)
    return simulation, simulation.provider


def scale(provider, target, *remove, name="a"):
    change = Change(provider.observe().revision, {name: GroupChange(target, remove)})
    return provider.apply(change, SPEC)


def workers(provider):
    listed = provider.observe().instances
    return {each.id: (each.phase, each.hindrance) for each in listed if not each.is_head}


def test_a_repeated_change_is_stale_and_buys_nothing():
    _, provider = cloud()
    change = Change(provider.observe().revision, {"a": GroupChange(2)})
    provider.apply(change, SPEC)
    with pytest.raises(StaleError):
        provider.apply(change, SPEC)
    scale(provider, 0)
    assert list(workers(provider)) == ["a-1", "a-2"]


def test_a_machine_is_billed_from_its_host_until_it_is_gone():
    simulation, provider = cloud(capacity=0, capacity_changes=((100, 1),), delete_s=7)
    scale(provider, 2)
    assert set(workers(provider).values()) == {(Phase.PENDING, WaitReason.NO_CAPACITY)}
    simulation.run_for(200)
    scale(provider, 0, "a-1", "a-2")
    simulation.run_for(200)
    assert measure(simulation).cost == pytest.approx((60, 0, 47))


def test_a_refusal_leaves_the_target_at_what_was_granted():
    _, provider = cloud(capacity=1, refuses=True, detail="over quota")
    assert scale(provider, 3) == {"a": "over quota"}
    assert provider.observe().targets == {"a": 1}


def test_a_replica_comes_and_goes_whole():
    simulation, provider = cloud(capacity=3)
    scale(provider, 2, name="slice")
    simulation.run_for(60)
    leads = {name: "lead" in node.total for name, node in simulation.ray.nodes.items()}
    assert leads == {"head": False, "slice-1-host0": True, "slice-1-host1": False}
    scale(provider, 1, "slice-1-host1", name="slice")
    simulation.run_for(60)
    assert list(simulation.ray.nodes) == ["head", "slice-2-host0", "slice-2-host1"]


@pytest.mark.parametrize("hindrance", WaitReason)
def test_a_held_machine_joins_only_once_it_is_released(hindrance):
    simulation, provider = cloud(hold=hindrance)
    scale(provider, 1)
    simulation.run_for(1000)
    assert workers(provider)["a-1"][1] is hindrance
    assert "a-1" not in simulation.ray.nodes
    provider.set_supply("a", hold=None)
    simulation.run_for(60)
    assert workers(provider) == {"a-1": (Phase.UP, WaitReason.NONE)}
    assert "a-1" in simulation.ray.nodes


def test_scripted_faults_show_as_a_real_providers_would():
    simulation, provider = cloud(never_creates=True)
    scale(provider, 1)
    assert (workers(provider), provider.targets) == ({}, {"a": 1})
    provider.set_supply("a", never_creates=False, crashes=True, fails_deletions=True)
    simulation.run_for(60)
    assert workers(provider)["a-1"][0] is Phase.EXITED
    assert scale(provider, 0, "a-1") == {"a": "a-1 cannot be deleted"}
    provider.set_supply("a", crashes=False, resources=fixed({"CPU": 6}))
    scale(provider, 2)
    simulation.run_for(60)
    assert simulation.ray.nodes["a-2"].total["CPU"] == fixed({"CPU": 6})["CPU"]


@pytest.mark.parametrize(("replaces", "expected"), [(True, ["a-3", "a-4"]), (False, ["a-2"])])
def test_lost_machines_are_replaced_only_as_kuberay_would(replaces, expected):
    simulation, provider = cloud()
    provider.replaces_lost = replaces
    provider.add("a", 2)
    provider.preempt("a-1", 0)
    provider.crash("a-2")
    simulation.run_for(10)
    assert list(workers(provider)) == expected
    assert provider.targets == {"a": len(expected)}


def test_preemptions_and_boots_do_not_depend_on_earlier_launches():
    def fates(churn):
        simulation, provider = cloud(boot=Span(60, 200), preemptions_per_hour=2, notice_s=0)
        for _ in range(churn):
            scale(provider, 0, *provider.add("a", 3))
            simulation.run_for(1)
        simulation.run_until(simulation.start_s + 10)
        scale(provider, 200)
        simulation.run_for(1800)
        return [(each.join_s, each.gone_s) for each in provider.history[-200:]]

    assert fates(0) == fates(5)
    assert any(gone_s for _, gone_s in fates(0))


def test_preemptions_come_at_the_stated_rate():
    slots = BootSchedule(0, 0)
    lives_s = [slots.next_preemption_s("a", slot, 2, 1000) - 1000 for slot in range(4000)]
    assert fmean(lives_s) == pytest.approx(1800, rel=0.05)
