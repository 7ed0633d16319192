import pytest

from tests.services.stack import Stack
from tests.state.stand_in import stand_in_gcs


@pytest.fixture
async def stack(tmp_path):
    return Stack(tmp_path)


@pytest.fixture
async def gcs():
    async with stand_in_gcs() as stand_in:
        del stand_in.state.node_states[1:]
        yield stand_in
