"""Backup and restore, and what a hub does about a damaged file."""

import asyncio
import contextlib
import gzip
import io
import os
import sqlite3

import pytest

from heliostat.api.hub.v1 import hub_pb2
from heliostat.errors import (
    InvalidInputError,
    LimitExceededError,
    RefusedError,
    TimedOutError,
    UnavailableError,
)
from heliostat_telemetry.hub import backup, restore
from tests.hub.rig import TOKEN, event, hour, report, running_hub, status, step
from tests.stored.formats import FILES

pytestmark = pytest.mark.virtual_time


def stage(content, folder):
    return restore.stage(io.BufferedReader(io.BytesIO(content)), "the file", folder)


async def add(hub, name, events=1):
    many = [event(n, message=os.urandom(2000).hex()) for n in range(events)]
    await hub.report(report(name, status=status(), events=many, cost_steps=[step(hour(), 1)]))


async def names(hub):
    return {each.info.name for each in (await hub.clusters()).clusters}


@pytest.fixture
async def saved(tmp_path):
    async with running_hub(tmp_path / "source") as hub:
        await add(hub, "saved", events=20)
        return await hub.backup()


@pytest.mark.parametrize("form", [bytes, gzip.decompress], ids=["packed", "unpacked"])
async def test_a_staged_backup_takes_over_at_the_next_start(tmp_path, saved, form):
    async with running_hub(tmp_path) as hub:
        await add(hub, "replaced")
        assert stage(form(saved), tmp_path).clusters == 1
        assert "a backup is staged" in (await hub.clusters()).warnings[0]
        with pytest.raises(RefusedError, match="another Heliostat is using"):
            restore.swap_in(tmp_path)
        assert await names(hub) == {"replaced"}
    for _ in range(2):
        async with running_hub(tmp_path) as hub:
            assert await names(hub) == {"saved"}
            assert (len(await hub.events()), (await hub.cost()).cost) == (20, 1)

    (kept,) = tmp_path.glob("hub.sqlite.replaced-*")
    stage(kept.read_bytes(), tmp_path)
    async with running_hub(tmp_path) as hub:
        assert await names(hub) == {"replaced"}


async def test_a_backup_is_of_one_moment_while_reports_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(backup, "CHUNK_BYTES", 2**16)
    parts = []
    async with running_hub(tmp_path / "source") as hub:
        await add(hub, "before", events=50)

        async def read_slowly(data):
            parts.append(data)
            # Enough for a checkpoint, which would change the file under the reader.
            await add(hub, f"during-{len(parts)}", events=300)
            with pytest.raises(LimitExceededError, match="another backup is being taken"):
                await hub.backup()

        await hub.service._backups.send(read_slowly)
        assert len(await names(hub)) == len(parts) + 1 > 5
        file = tmp_path / "source" / "hub.sqlite"
        assert file.stat().st_size < 2**20
        await add(hub, "after")
        assert file.stat().st_size > 2**22
    stage(b"".join(parts), tmp_path)
    async with running_hub(tmp_path) as hub:
        assert (await names(hub), len(await hub.events())) == ({"before"}, 50)


async def test_a_backup_that_is_not_read_is_given_up(tmp_path):
    async with running_hub(tmp_path) as hub:
        with pytest.raises(TimedOutError, match="none of it was read for 60 s"):
            await hub.service._backups.send(lambda _: asyncio.Event().wait())
        call = hub.stub.Backup(
            hub_pb2.BackupRequest(), metadata=[("authorization", f"Bearer {TOKEN}")]
        )
        await call.read()
        call.cancel()
        await asyncio.sleep(1)
        assert stage(await hub.backup(), tmp_path / "other").clusters == 0


def changed(content, folder, statement):
    (path := folder / "changed.sqlite").write_bytes(content)
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(statement)
    return path.read_bytes()


async def test_a_bad_backup_is_refused_and_leaves_nothing_behind(tmp_path, saved):
    plain, middle = gzip.decompress(saved), len(saved) // 2
    bad = [
        (b"", "is empty"),
        (b"error: unable to upgrade connection\n", "is not a backup of a hub"),
        (gzip.compress(b"a tar file, say" * 9), "is not a backup of a hub"),
        (saved[:middle], "is truncated"),
        (saved[:-1], "is truncated"),
        (plain[:-4096], "is truncated"),
        (plain[:20], "is truncated"),
        (saved[:middle] + bytes([saved[middle] ^ 1]) + saved[middle + 1 :], "is damaged"),
        (saved.replace(b"\n", b"\r\n"), "is (damaged|truncated)"),
        (plain[:4096] + bytes(8192) + plain[12288:], "is damaged"),
        ((FILES / "v1-history.sqlite").read_bytes(), "is an SQLite file, but not a hub's"),
        (changed(plain, tmp_path, "PRAGMA user_version = 99"), "has schema version 99"),
    ]
    for content, words in bad:
        with pytest.raises(InvalidInputError, match=f"^the file {words}"):
            stage(content, tmp_path / "state")
        assert not list((tmp_path / "state").iterdir())


async def test_a_file_that_cannot_be_opened_is_set_aside_with_a_warning(tmp_path):
    (tmp_path / "hub.sqlite").write_bytes(b"not a database" * 1000)
    for _ in range(2):
        async with running_hub(tmp_path) as hub:
            await add(hub, "train")
            (warning,) = (await hub.clusters()).warnings
        (kept,) = tmp_path.glob("hub.sqlite.damaged-*")
        assert f"`heliostat hub restore`, and delete {kept}" in warning


async def test_damage_deep_in_the_file_is_reported_and_is_not_backed_up(tmp_path, saved):
    path = tmp_path / "hub.sqlite"
    path.write_bytes(gzip.decompress(saved))
    with contextlib.closing(sqlite3.connect(path)) as database:
        (page,) = database.execute("SELECT rootpage FROM sqlite_schema WHERE name = 'events'")
    with path.open("r+b") as file:
        file.seek((page[0] - 1) * 4096)
        file.write(b"\xff" * 4096)

    async with running_hub(tmp_path) as hub:
        assert (await hub.cost()).cost == 1
        for call in (hub.backup, hub.events, lambda: add(hub, "train")):
            with pytest.raises(UnavailableError, match=r"is damaged .* restore a backup"):
                await call()
        assert "is damaged" in (await hub.clusters()).warnings[0]
