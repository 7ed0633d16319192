"""Which tags reach a stand-in GCS, whose version a test can choose."""

import pytest
from ray import __version__
from ray._common.usage.usage_lib import TagKey

from heliostat_llm.tags import usage_tags
from heliostat_state import keys
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.usage_tags import known_tags
from tests.llm_registry.registry import registry_in
from tests.state.stand_in import stand_in_gcs
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual_time

MODELS = keys.usage_tag_key("LLM_SERVE_MODELS")


@pytest.fixture
async def gcs():
    async with stand_in_gcs() as stand_in:
        yield stand_in


def pretend(monkeypatch, version):
    async def ray_version(client):
        await client.identify()
        return version

    monkeypatch.setattr(GcsClient, "ray_version", ray_version)


def test_tags_known_for_the_installed_ray_are_those_of_ours_that_it_has():
    ours = set(usage_tags([], 0)) - {"AUTOSCALER_VERSION"}
    assert set(known_tags(__version__)) == ours & set(TagKey.keys())
    assert set(known_tags("2.47.1")) == ours


def test_no_tag_is_known_outside_the_releases_that_were_checked():
    counts = {"2.43.0": 0, "2.44.0": 14, "2.55.1": 14, "2.56.0": 12, "2.61.0": 12, "2.999.0": 0}
    counts |= dict.fromkeys(["3.0.0.dev0", "2.56.0rc0", ""], 0)
    assert {version: len(known_tags(version)) for version in counts} == counts


async def test_tags_are_put_right_when_others_change_them_and_otherwise_left(
    gcs, tmp_path, monkeypatch
):
    pretend(monkeypatch, "2.47.1")
    async with registry_in(tmp_path, gcs=gcs.address, write_tags=True) as registry:
        await eventually(lambda: len(gcs.store) == 14, "all 14 tags")
        await registry.record(architecture="Llama")
        wanted = (await registry.usage()).tags
        del wanted["AUTOSCALER_VERSION"]
        held = {keys.usage_tag_key(name): value.encode() for name, value in wanted.items()}
        await eventually(lambda: gcs.store == held, "the model's tags")
        gcs.writes.clear()
        gcs.store[MODELS] = b"Llama,Deleted"
        await eventually(lambda: gcs.store[MODELS] == b"Llama", "the correction")
        await gcs.polled()
    assert [each.key for each in gcs.writes] == [MODELS.name]
    assert keys.usage_tag_key("AUTOSCALER_VERSION") not in gcs.store


async def test_nothing_is_written_unasked(gcs, tmp_path, monkeypatch):
    pretend(monkeypatch, "2.60.0")
    async with registry_in(tmp_path, gcs=gcs.address) as registry:
        await registry.record()
        await gcs.polled()
    assert not gcs.writes


@pytest.mark.parametrize(
    ("version", "shadow", "words"),
    [("3.0.0.dev0", False, "runs Ray '3.0.0.dev0'"), ("2.60.0", True, "shadow mode")],
)
async def test_refused_write_is_reported(gcs, tmp_path, monkeypatch, version, shadow, words):
    pretend(monkeypatch, version)
    async with registry_in(tmp_path, gcs=gcs.address, shadow=shadow, write_tags=True) as registry:
        await registry.record()
        await registry.until_problem(words)
    assert not gcs.writes


async def test_cluster_of_heartbeats_has_nowhere_to_write(tmp_path):
    async with registry_in(tmp_path, write_tags=True) as registry:
        assert "--gcs-address" in await registry.until_problem("not being written")
