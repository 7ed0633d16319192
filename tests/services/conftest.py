import pytest

from tests.services.stack import Stack


@pytest.fixture
async def stack(tmp_path):
    return Stack(tmp_path)
