"""Stored files on a file system that is really full."""

import shutil
import subprocess
import sys
import textwrap

import pytest

from tests.stored.formats import FILES, FORMATS
from tests.support.disk import small_disk

every_way = pytest.mark.parametrize("inodes", [False, True], ids=["no blocks", "no inodes"])


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk") as mounted:
        yield mounted


def run_on(disk, program):
    prelude = f"from pathlib import Path\nfolder = Path({str(disk.path)!r})\n"
    command = [*disk.prefix, sys.executable, "-c", prelude + textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


@every_way
def test_every_kept_file_is_read_whole_and_left_unharmed(disk, inodes):
    for stored in FORMATS:
        shutil.copyfile(stored.kept(min(stored.contents)), disk.outside / stored.file_name)
    read_all = """
        from tests.stored.formats import FORMATS
        for each in FORMATS:
            assert each.read(folder / each.file_name) == each.contents[min(each.contents)], each
    """
    disk.fill(inodes=inodes)
    run_on(disk, read_all)
    journal = (disk.outside / "journal.sqlite").read_bytes()
    assert journal == (FILES / "v3-journal.sqlite").read_bytes()
    disk.free()
    run_on(disk, read_all)
    assert not list(disk.outside.glob("*.damaged-*"))


@every_way
def test_commits_of_a_process_that_crashed_are_read_and_kept(disk, inodes):
    opening = """
        import os, shutil, sqlite3, pytest
        from heliostat.storage import open_database
        with open_database(folder / "db", ["CREATE TABLE t (a)"]) as database:
    """
    crash = """
            with database:
                database.execute("INSERT INTO t VALUES (1)")
            os._exit(0)
    """
    run_on(disk, opening + crash)
    disk.fill(inodes=inodes)
    recover = """
            assert database.execute("SELECT * FROM t").fetchall() == [(1,)]
            with pytest.raises(sqlite3.OperationalError, match="is full"), database:
                database.execute("INSERT INTO t VALUES (2)")
            shutil.rmtree(folder / "filler")
            with database:
                database.execute("INSERT INTO t VALUES (3)")
        assert sqlite3.connect(folder / "db").execute("SELECT * FROM t").fetchall() == [(1,), (3,)]
    """
    run_on(disk, opening + recover)


@every_way
def test_small_files_are_written_once_there_is_space(disk, inodes):
    disk.fill(inodes=inodes)
    program = """
        import asyncio, shutil
        from heliostat import disk
        from heliostat_instances.providers.process.lock_file import locked
        from heliostat_instances.providers.ray_plugin.pending_launches import PendingLaunches
        from heliostat_instances.providers.vertex.pending_resize import ResizeFile
        from heliostat_sim.recording.file import Writer
        from heliostat_sim.recording.records import line_of
        from tests.stored import contents, formats
        from tests.support.waiting import eventually

        async def main():
            disk.RETRY_S = 0.01
            ResizeFile(folder).store(contents.RESIZE)
            launches = PendingLaunches(folder)
            with launches.editing() as edited:
                edited.revision, edited.launches = contents.LAUNCHES
            with locked(folder / "nodes.lock") as nodes:
                nodes.record_change(["node-1"])
            with locked(folder / "nodes.lock") as again:
                assert (again.generation, list(again.removed)) == (nodes.generation, ["node-1"])
            recording = Writer(folder / "recording", 2**20)

            shutil.rmtree(folder / "filler")
            await eventually(lambda: ResizeFile(folder).load(contents.VERTEX_CLUSTER), "a retry")
            with launches.editing(), locked(folder / "nodes.lock"):
                assert "node-1" in (folder / "nodes.lock").read_text()
            assert formats.read_launches(folder / "launches.json") == contents.LAUNCHES
            recording.append(line_of(contents.RECORDING[0]))
            assert formats.read_recording(folder / "recording") == contents.RECORDING[:1]

        asyncio.run(main())
    """
    run_on(disk, program)


# An earlier version's file of about 1.5 MiB, on a disk that has `free_mib` left.
OLD_FILE = """
    import os, shutil, sqlite3, pytest
    from heliostat import storage
    from heliostat_telemetry import cost_store, event_store
    path = folder / "db"
    migrations, table, row, count = {{
        "ledger": (cost_store.MIGRATIONS, "costs", "?, 60, 'cpu-workers', 1, 0, 1.5, 1.5", 32_000),
        "history": (event_store.MIGRATIONS, "events", "?1,?1,0,0,'','','',zeroblob(300)", 4000),
    }}[{kind!r}]
    with storage.open_database(path, migrations[:1]) as old, old:
        old.executemany(f"INSERT INTO {{table}} VALUES ({{row}})", [(n,) for n in range(count)])
    size = path.stat().st_size

    def free():
        return shutil.disk_usage(folder).free

    def leave(room):
        (folder / "filler").unlink(missing_ok=True)
        (folder / "filler").write_bytes(bytes(free() - int(room)))

    def rows(database):
        return database.execute(f"SELECT count(*) FROM {{table}}").fetchone()[0]

    def delete_all(database):
        with database:
            database.execute(f"DELETE FROM {{table}}")

    attempts, migrate = [], storage._migrate

    def counted(connection, migrations):
        attempts.extend(file for _, _, file in connection.execute("PRAGMA database_list") if file)
        migrate(connection, migrations)

    storage._migrate = counted
"""
every_copied_file = pytest.mark.parametrize("kind", ["ledger", "history"])


@every_copied_file
def test_upgrade_waits_for_the_room_that_it_names_and_leaves_no_log_behind(disk, kind):
    program = """
    leave(size)
    before = free()
    with storage.open_database(path, migrations) as database:
        for _ in range(3):
            with pytest.raises(sqlite3.OperationalError, match="needs 4 MiB of free space"):
                delete_all(database)
        assert (rows(database), free(), attempts) == (count, before, [])

        leave(size * storage.MIGRATION_ROOM + 4096)
        with database:
            database.execute(f"UPDATE {table} SET node_type = node_type WHERE 0")
        assert rows(database) == count
        assert sum(each.stat().st_size for each in folder.glob("db-*")) < 2**16
        assert free() > size
        delete_all(database)
    assert sqlite3.connect(path).execute("PRAGMA user_version").fetchone() == (len(migrations),)
    """
    run_on(disk, OLD_FILE.format(kind=kind) + program)


@every_copied_file
@pytest.mark.parametrize("share", [0.3, 1.05])
def test_upgrade_that_runs_out_of_space_gives_it_back_and_is_not_repeated(disk, kind, share):
    program = f"""
    # As under a quota, the disk seems to have room.
    storage.MIGRATION_ROOM = 0.01
    leave(size * {share})
    before = free()
    for _ in range(2):
        with storage.open_database(path, migrations) as database:
            with pytest.raises(sqlite3.OperationalError, match="of free space"):
                delete_all(database)
            assert (rows(database), len(attempts)) == (count, 1)
            assert free() > before - 2**16

    (folder / "filler").unlink()
    with storage.open_database(path, migrations) as database:
        later_s = storage.time.monotonic() + storage.MIGRATION_RETRY_S
        storage.time.monotonic = lambda: later_s
        with database:
            assert rows(database) == count
        delete_all(database)
    """
    run_on(disk, OLD_FILE.format(kind=kind) + program)
