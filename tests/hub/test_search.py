"""Finding a hub's clusters by a part of a name."""

import pytest

from heliostat.errors import InvalidInputError
from tests.hub.rig import info, report, running_hub, status

pytestmark = pytest.mark.virtual_time

CLUSTERS = [
    info("train-llama", "vision", team="Größe"),
    info("etl-x7k2p", "data", owner_kind="RayJob", owner_name="Nightly"),
    info("100%", "odd"),
    info("a_b", "odd"),
    info("a-b", "odd"),
]
FOUND = {
    "LLAMA": ["train-llama"],
    "isio": ["train-llama"],
    "vision/train": ["train-llama"],
    "GRÖSSE": ["train-llama"],
    "nightly": ["etl-x7k2p"],
    "%": ["100%"],
    "a_b": ["a_b"],
    "odd": ["100%", "a-b", "a_b"],
    "x7k2pNightly": [],
    "' OR 1 --": [],
}


@pytest.mark.parametrize("has_ended", [False, True])
async def test_search_is_for_plain_text_in_any_case_and_keeps_the_totals(tmp_path, has_ended):
    async with running_hub(tmp_path) as hub:
        for each in CLUSTERS:
            await hub.report(report(each, status=status(), goodbye=has_ended))
        everything = await hub.clusters()
        for text, names in FOUND.items():
            found = await hub.clusters(query=text, include_ended=has_ended)
            assert sorted(each.info.name for each in found.clusters) == names, text
            assert (found.counts, found.cost) == (everything.counts, everything.cost)
        assert len((await hub.clusters(query="odd")).clusters) == (0 if has_ended else 3)
        assert not (await hub.clusters(query="odd", namespace="data", include_ended=True)).clusters


async def test_bad_search_and_the_token_of_another_search_are_refused(tmp_path):
    async with running_hub(tmp_path) as hub:
        for each in CLUSTERS:
            await hub.report(report(each))
        token = (await hub.clusters(query="odd", page_size=1)).next_page_token
        with pytest.raises(InvalidInputError, match="for these filters"):
            await hub.clusters(query="a", page_token=token)
        for text in ("a" * 257, "a\0b"):
            with pytest.raises(InvalidInputError, match="query can have at most 256"):
                await hub.clusters(query=text)
