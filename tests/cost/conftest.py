import pytest

from heliostat.storage import open_database
from heliostat_telemetry.cost_store import MIGRATIONS, CostStore


@pytest.fixture
def database(tmp_path):
    with open_database(tmp_path / "ledger.sqlite", MIGRATIONS) as database:
        yield database


@pytest.fixture
def ledger(database):
    return CostStore(database)
