"""The Python client of the hub, against a real one."""

from datetime import UTC, datetime, timedelta

import pytest

from heliostat import errors
from heliostat.client import AsyncHubClient, HubClient
from tests.hub import company
from tests.hub.rig import TOKEN


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with company.company_hub(tmp_path_factory.mktemp("hub")) as running:
        yield running


def test_blocking_client_finds_the_hub_by_its_variables_and_reads_every_page(hub, monkeypatch):
    monkeypatch.setattr("heliostat.client.hub_pages.MAX_PAGE_SIZE", 2)
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    with HubClient() as client:
        listing = client.clusters(include_ended=True)
        assert (len(listing.clusters), listing.next_page_token) == (9, "")
        assert listing.clusters[0].problem == company.NO_PATCH
        assert [each.info for each in client.clusters(namespace="vision").clusters] == [
            company.TRAIN
        ]
        assert client.cluster("etl", namespace="vision").other_matches == 1
        assert len(client.models(include_ended=True)) == 3
        assert client.savings(cluster="chat").per_month == 900
        assert {each.team for each in client.budgets().budgets} == {"vision", "search"}
        assert client.cost(cluster="etl").cost == pytest.approx(12)
        top = client.cost(by="namespace", share_idle=True).groups[0]
        assert (top.name, top.cost) == ("vision", pytest.approx(132))
        lately = datetime.now(UTC) - timedelta(hours=1)
        (event,) = client.events(namespace="search", instance_id="worker-1", start=lately)
        assert event.cluster == company.CHAT
        with pytest.raises(errors.NotFoundError):
            client.cluster("nobody")


async def test_async_client_takes_a_token_and_a_ca(hub):
    async with AsyncHubClient(hub.address, token=company.READER, ca=hub.ca_file) as client:
        assert [each.info for each in (await client.clusters()).clusters] == [company.CHAT]
        with pytest.raises(errors.PermissionDeniedError):
            await client.cost(namespace="vision")
        with pytest.raises(errors.InvalidInputError, match="cannot be sent"):
            await client.savings(cluster="\ud800")


def test_token_of_a_cluster_is_not_sent_to_the_hub(hub, monkeypatch):
    monkeypatch.setenv("HELIOSTAT_TOKEN", TOKEN)
    with (
        HubClient(hub.address, ca=hub.ca_file) as client,
        pytest.raises(errors.UnauthenticatedError),
    ):
        client.clusters()


def test_ca_without_tls_is_refused():
    with pytest.raises(errors.InvalidInputError, match="give one of them"):
        AsyncHubClient("hub.invalid:7464", ca="ca.crt", plaintext=True)
