"""The registry's RPCs."""

import math

import pytest

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.errors import InvalidInputError, LimitExceededError
from heliostat_telemetry.llm_registry import store
from tests.llm_registry.registry import bundles_of, need_of, registry_in
from tests.state.stand_in import node, stand_in_gcs

pytestmark = pytest.mark.virtual_time

TWO_GPUS = [{"resources": {"CPU": 1, "GPU": 1}}, {"resources": {"GPU": 1}}]


def named(*names, application="app"):
    return [{"application": application, "deployment": name} for name in names]


async def test_tags_and_need_cover_every_record_in_first_report_order(registry):
    llama = {"architecture": "Llama", "tensor_parallel": 2, "gpu_type": "H100"}
    await registry.record("z", **llama, fixed_replicas=1, gpus_per_replica=4)
    await registry.record(
        "a",
        application="other",
        architecture="Qwen2",
        autoscaling={"min_replicas": 1, "initial_replicas": 2, "max_replicas": 4},
        lora_adapters=2,
        json_mode=False,
        gpu_type="L4",
        gpus_per_replica=0.4,
    )
    assert await registry.record("z", fixed_replicas=3) == 0
    usage = await registry.usage()
    assert {name.removeprefix("LLM_SERVE_"): value for name, value in usage.tags.items()} == {
        "SERVE_MULTIPLE_MODELS": "1",
        "SERVE_MULTIPLE_APPS": "1",
        "JSON_MODE_MODELS": "Llama",
        "JSON_MODE_NUM_REPLICAS": "3",
        "LORA_BASE_MODELS": "Qwen2",
        "INITIAL_NUM_LORA_ADAPTERS": "2",
        "AUTOSCALING_ENABLED_MODELS": "Qwen2",
        "AUTOSCALING_MIN_REPLICAS": "1",
        "AUTOSCALING_MAX_REPLICAS": "4",
        "TENSOR_PARALLEL_DEGREE": "2,1",
        "NUM_REPLICAS": "3,2",
        "MODELS": "Llama,Qwen2",
        "GPU_TYPE": "H100,L4",
        "NUM_GPUS": "4,1",
        "AUTOSCALER_VERSION": "v2",
    }
    assert (usage.gpus_at_min, usage.gpus_at_max, usage.models_of_unknown_need) == (12.4, 13.6, 0)


async def test_unknown_need_is_counted_apart_and_not_as_zero(registry):
    await registry.record("vague", fixed_replicas=2)
    await registry.record("gang", fixed_replicas=8, gang_size=4, bundles=TWO_GPUS)
    assert list(map(need_of, (await registry.records()).values())) == [None, (16, 16)]
    usage = await registry.usage()
    assert (usage.gpus_at_max, usage.models_of_unknown_need) == (16, 1)


async def test_repeat_keeps_what_it_lacks_and_changes_what_it_gives(registry):
    await registry.record(architecture="Llama", lora_adapters=3, fixed_replicas=2, bundles=TWO_GPUS)
    await registry.record(
        architecture="UNSPECIFIED", uses_lora=True, autoscaling={"max_replicas": 5}
    )
    record = await registry.only()
    assert (record.model.architecture, record.model.lora_adapters) == ("Llama", 3)
    assert need_of(record) == (0, 10)
    await registry.record(lora_adapters=0, fixed_replicas=1)
    assert await registry.tag("INITIAL_NUM_LORA_ADAPTERS") == "0"
    await registry.record(uses_lora=False)
    await registry.record(uses_lora=True)
    assert await registry.tag("INITIAL_NUM_LORA_ADAPTERS") == "UNSPECIFIED"
    assert await registry.tag("AUTOSCALING_MAX_REPLICAS") == ""


async def test_repeat_drops_what_it_shows_to_be_out_of_date(registry):
    await registry.record(model_id="a", architecture="Llama", gpu_type="H100", gpus_per_replica=8)
    await registry.record(bundles=TWO_GPUS, tensor_parallel=2)
    await registry.record(gpus_per_replica=2)
    record = await registry.only()
    assert (record.model.gpu_type, len(bundles_of(record)), need_of(record)) == ("", 2, (2, 2))
    await registry.record(tensor_parallel=4)
    assert need_of(await registry.only()) is None
    await registry.record(model_id="b")
    assert await registry.tag("MODELS") == "UNSPECIFIED"


async def test_removal_takes_one_deployment_or_one_application(registry):
    await registry.record_all(named("Prefill:m", "Decode:m", "x") + named("x", application="b"))
    assert [await registry.remove("app", name) for name in ("x", "x", "")] == [1, 0, 0]
    assert await registry.remove("app") == 2
    assert list(await registry.records()) == ["b/x"]
    with pytest.raises(InvalidInputError, match="application is required"):
        await registry.remove("")


async def test_report_of_a_whole_application_drops_its_other_models(registry):
    await registry.record_all(named("old", "kept") + named("old", application="b"))
    await registry.record_all(named("new", "kept"), whole_applications=["app"])
    assert list(await registry.records()) == ["app/kept", "b/old", "app/new"]


async def test_pages_miss_nothing_when_records_come_and_go(registry):
    await registry.record_all(named(*"edc"))
    first = await registry.page(page_size=2)
    for name in "edc":
        await registry.remove("app", name)
    await registry.record_all(named(*"ba"))
    second = await registry.page(page_size=2, page_token=first.next_page_token)
    assert [each.model.deployment for each in (*first.records, *second.records)] == list("edba")
    assert not second.next_page_token
    with pytest.raises(InvalidInputError, match="page_token"):
        await registry.page(page_token="9" * 30)


async def test_bad_model_is_refused_by_field_and_nothing_of_its_call_is_stored(registry):
    for fields, complaint in [
        ({"application": ""}, "application is required"),
        ({"architecture": "x" * 257}, "architecture has over 256"),
        ({"fixed_replicas": -1}, "fixed_replicas is -1"),
        ({"tensor_parallel": 0}, "tensor_parallel is 0"),
        ({"gpus_per_replica": math.nan}, "gpus_per_replica is nan"),
        ({"autoscaling": {"min_replicas": 2, "max_replicas": 1}}, "max_replicas is 1"),
        ({"autoscaling": {"max_replicas": 1, "initial_replicas": 2}}, "initial_replicas is 2"),
        ({"uses_lora": False, "lora_adapters": 1}, "uses_lora is false"),
        ({"strategy": 9}, "strategy is 9"),
        ({"bundles": [{}]}, "must ask for"),
        ({"bundles": [{"resources": {"GPU": math.inf}}]}, "is inf"),
        ({"bundles": [{"resources": {"GPU": 1}, "count": 4000}] * 2}, "over 4,096 bundles"),
        ({"bundles": [{"resources": {"x" * 20_000: 1}}]}, "larger than 16 KiB"),
    ]:
        with pytest.raises(InvalidInputError, match=rf"models\[1\].*{complaint}"):
            await registry.record_all([*named("good"), named("bad")[0] | fields])
    assert not await registry.records()


async def test_full_registry_refuses_new_records_and_still_takes_repeats(registry):
    await registry.record_all(named(*map(str, range(store.MAX_RECORDS - 1))))
    with pytest.raises(LimitExceededError, match="at most 1,000"):
        await registry.record_all(named("last", "too many"))
    assert await registry.record("last") == 1
    assert await registry.record("last", architecture="Llama") == 0


async def test_gpu_type_comes_from_the_one_kind_that_the_nodes_have(registry):
    await registry.record("any", bundles=TWO_GPUS)
    await registry.record("named", gpu_type="H100")
    await registry.record("cpu", bundles=[{"resources": {"CPU": 2}}])
    assert await registry.tag("GPU_TYPE") == "UNSPECIFIED,H100,UNSPECIFIED"
    await registry.beat("a", {"GPU": 1}, labels={"ray.io/accelerator-type": "L4"})
    assert await registry.tag("GPU_TYPE") == "L4,H100,UNSPECIFIED"
    assert "gpu_type" in (await registry.records())["app/any"].inferred
    await registry.beat("b", {"GPU": 1, "accelerator_type:T4": 1})
    assert await registry.tag("GPU_TYPE") == "UNSPECIFIED,H100,UNSPECIFIED"


async def test_hardware_of_dead_nodes_does_not_count(tmp_path):
    async with stand_in_gcs() as gcs:
        gcs.state.node_states.append(node(b"1" * 28, **{"accelerator_type:T4": 1}))
        gcs.state.node_states.append(node(b"2" * 28, ray_pb.DEAD, **{"accelerator_type:L4": 1}))
        async with registry_in(tmp_path, gcs=gcs.address) as registry:
            await gcs.polled()
            await registry.record()
            assert await registry.tag("GPU_TYPE") == "T4"
