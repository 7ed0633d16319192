import contextlib
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from heliostat.errors import InvalidInputError, RefusedError
from heliostat.lifecycle.transaction import Transaction
from heliostat.model.fleet import Fleet
from heliostat.storage import open_database, open_for_reading
from heliostat_instances.journal import MIGRATIONS, Journal
from tests.support.values import NOW, instance

FIRST = "CREATE TABLE t (a)"
SECOND = "ALTER TABLE t ADD COLUMN b DEFAULT 2"


def test_older_file_is_migrated_with_its_rows(tmp_path):
    with open_database(tmp_path / "db", [FIRST]) as database, database:
        database.execute("INSERT INTO t VALUES (1)")
    with open_database(tmp_path / "db", [FIRST, SECOND]) as database:
        assert database.execute("SELECT * FROM t").fetchall() == [(1, 2)]
        assert database.execute("PRAGMA user_version").fetchone() == (2,)


def test_newer_file_is_refused_and_left_as_it_is(tmp_path):
    with open_database(tmp_path / "db", [FIRST, SECOND]):
        pass
    before = (tmp_path / "db").read_bytes()
    with pytest.raises(InvalidInputError, match="has schema version 2"):
        open_database(tmp_path / "db", [FIRST]).__enter__()
    assert (tmp_path / "db").read_bytes() == before


def test_damaged_file_is_kept_aside(tmp_path):
    (tmp_path / "db").write_bytes(b"precious" * 100)
    with open_database(tmp_path / "db", [FIRST]) as database:
        assert database.execute("SELECT * FROM t").fetchall() == []
    (aside,) = tmp_path.glob("db.damaged-*")
    assert aside.read_bytes() == b"precious" * 100


def test_second_owner_is_refused(tmp_path):
    with (
        open_database(tmp_path / "db", [FIRST]),
        pytest.raises(RefusedError, match="another Helio"),
    ):
        open_database(tmp_path / "db", [FIRST]).__enter__()


def rows(connection):
    return [value for (value,) in connection.execute("SELECT a FROM t")]


def insert(database, value):
    with database:
        database.execute("INSERT INTO t VALUES (?)", (value,))


def opened_as_the_first_release_did(path):
    connection = sqlite3.connect(path)
    connection.executescript(f"PRAGMA journal_mode = WAL; {FIRST}; PRAGMA user_version = 1")
    insert(connection, 1)
    return contextlib.closing(connection)


@pytest.mark.parametrize("shared", [False, True])
def test_no_file_is_shared_as_memory_which_nfs_cannot_do(tmp_path, shared):
    with open_database(tmp_path / "db", [FIRST], shared=shared) as database:
        insert(database, 1)
        with contextlib.closing(open_for_reading(tmp_path / "db")) as reader:
            assert rows(reader) == [1]
            assert str(tmp_path) not in Path("/proc/self/maps").read_text()
            assert not list(tmp_path.glob("*-shm"))


@pytest.mark.parametrize("shared", [False, True])
def test_commits_in_the_log_of_a_crashed_first_release_are_kept(tmp_path, shared):
    (tmp_path / "old").mkdir()
    with opened_as_the_first_release_did(tmp_path / "old" / "db"):
        crashed = shutil.copytree(tmp_path / "old", tmp_path / "crashed")
    assert (crashed / "db-wal").stat().st_size
    with open_database(crashed / "db", [FIRST], shared=shared) as database:
        insert(database, 2)
        assert rows(database) == [1, 2]
        assert str(crashed) not in Path("/proc/self/maps").read_text()


def test_shared_file_is_shared_with_a_first_release_that_still_runs(tmp_path):
    with (
        opened_as_the_first_release_did(tmp_path / "db") as old,
        open_database(tmp_path / "db", [FIRST], shared=True) as new,
    ):
        insert(new, 2)
        insert(old, 3)
        assert rows(old) == rows(new) == [1, 2, 3]


def test_two_processes_write_one_shared_file(tmp_path):
    program = f"""
from pathlib import Path
from heliostat.storage import open_database
with open_database(Path({str(tmp_path)!r}) / "db", [{FIRST!r}], shared=True) as other, other:
    other.execute("INSERT INTO t VALUES (2)")
"""
    with open_database(tmp_path / "db", [FIRST], shared=True) as database:
        insert(database, 1)
        subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
        insert(database, 3)
        assert rows(database) == [1, 2, 3]


def test_file_in_use_is_read_again_if_a_checkpoint_tore_the_copy(tmp_path, monkeypatch):
    copy, later = shutil.copyfile, [2]

    def copy_while_the_owner_writes(source, target):
        copy(source, target)
        if later:
            database.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()
            insert(database, later.pop())

    with open_database(tmp_path / "db", [FIRST]) as database:
        insert(database, 1)
        monkeypatch.setattr(shutil, "copyfile", copy_while_the_owner_writes)
        with contextlib.closing(open_for_reading(tmp_path / "db")) as reader:
            assert rows(reader) == [1, 2]
        insert(database, 3)
    with open_database(tmp_path / "db", [FIRST]) as database:
        assert rows(database) == [1, 2, 3]


def test_journal_gives_back_every_field_and_skips_only_a_bad_record(tmp_path):
    transaction = Transaction(Fleet(), NOW)
    fields = {"keep_until_s": NOW + 0.25, "join_time_s": NOW, "node_id": "ab", "ip": "10.0.0.1"}
    fields |= {"replica_id": "r", "decision_id": "d", "traceparent": "t", "provider_detail": "p"}
    transaction.back_off(
        transaction.add(instance("m", "gpu", "STARTING", waiting_for_host=True, **fields)), "no"
    )
    step = transaction.finish()
    with open_database(tmp_path / "db", MIGRATIONS) as database:
        Journal(database).write(step, {"d": b"digest"})
    with sqlite3.connect(tmp_path / "db") as outside:
        outside.execute("INSERT INTO instances VALUES ('bad', x'ffff')")
    outside.close()
    with open_database(tmp_path / "db", MIGRATIONS) as database:
        assert Journal(database).load() == step.fleet
        assert Journal(database).load_plans() == {"d": b"digest"}
