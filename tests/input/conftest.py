import pytest

from tests.input.server import serving


@pytest.fixture
async def server(tmp_path):
    async with serving(tmp_path) as running:
        yield running
