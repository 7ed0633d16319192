import sqlite3

import pytest

from heliostat.errors import InvalidInputError, RefusedError
from heliostat.lifecycle.transaction import Transaction
from heliostat.model.fleet import Fleet
from heliostat.storage import open_database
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
