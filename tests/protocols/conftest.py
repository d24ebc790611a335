import pytest

from tests.support.shop import Shop


@pytest.fixture(scope="module")
async def shop(temporal_address, tmp_path_factory):
    async with Shop.open(temporal_address, tmp_path_factory.mktemp("shop")) as shop:
        yield shop
