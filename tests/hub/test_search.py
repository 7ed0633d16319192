"""Finding a hub's clusters by a part of a name."""

import zlib

import pytest

from heliostat.errors import InvalidInputError
from heliostat.explain.clock_marks import pack
from tests.hub.rig import explanations, info, report, running_hub, status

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


def running(jobs, *cluster, **parts):
    return report(*cluster, status=status(), explanations=pack(explanations(jobs)), **parts)


async def jobs_found(hub, text, **filters):
    clusters = (await hub.clusters(query=text, **filters)).clusters
    return {x.info.name: (list(x.matching_jobs), x.more_matching_jobs) for x in clusters}


async def test_search_finds_jobs_and_names_a_few_of_them(tmp_path):
    tunes = [f"Finetune-{n}" for n in (10, 11, 12, 13, 1)]
    async with running_hub(tmp_path) as hub:
        await hub.report(running(["eval", "Größe\0x", *tunes], "shared", "vision"))
        await hub.report(running(["finetune-2", "finetune-2"], "other", "data"))
        await hub.report(running(["eval"], "finetuners", "data"))
        assert await jobs_found(hub, "FINETUNE") == {
            "shared": (tunes[:3], 2),
            "other": (["finetune-2"], 0),
            "finetuners": ([], 0),
        }
        assert await jobs_found(hub, "finetune-1") == {"shared": (["Finetune-1", *tunes[:2]], 2)}
        assert await jobs_found(hub, "GRÖSSE") == {"shared": (["Größe\0x"], 0)}
        assert await jobs_found(hub, "eval", namespace="data") == {"finetuners": (["eval"], 0)}
        assert await jobs_found(hub, "evalGr") == await jobs_found(hub, "f%2") == {}
        assert list((await jobs_found(hub, "")).values()) == [([], 0)] * 3
        token = (await hub.clusters(query="finetune", page_size=1)).next_page_token
        assert (await jobs_found(hub, "finetune", page_token=token))["other"] == (["finetune-2"], 0)


async def test_search_follows_the_last_report_and_unpacks_nothing(tmp_path, monkeypatch):
    async with running_hub(tmp_path) as hub:
        await hub.report(running(["tune-1"]))
        await hub.report(running(["tune-2"]))
        await hub.report(report(status=status()))
    async with running_hub(tmp_path) as hub:
        with monkeypatch.context() as patch:
            patch.delattr(zlib, "decompress")
            assert await jobs_found(hub, "tune") == {"train": (["tune-2"], 0)}
        await hub.report(running([]))
        assert await jobs_found(hub, "tune") == {}
        await hub.report(running(["train-3"], goodbye=True))
        assert await jobs_found(hub, "train-3", include_ended=True) == {}
        assert await jobs_found(hub, "train", include_ended=True) == {"train": ([], 0)}


async def test_search_is_of_a_hundred_names_of_a_bounded_length(tmp_path):
    async with running_hub(tmp_path) as hub:
        await hub.report(running(["x" * 257, "x" * 256, *(f"job-{n}" for n in range(200))]))
        assert await jobs_found(hub, "xx") == {"train": (["x" * 256], 0)}
        assert await jobs_found(hub, "job-") == {"train": (["job-0", "job-1", "job-2"], 95)}
