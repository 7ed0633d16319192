"""Every page says what is going on, whatever state its cluster is in and whatever its URL holds."""

import html
import re

import pytest

from heliostat.api.autoscaler.v1.autoscaler_pb2 import PauseRequest
from heliostat.rpc.hub_connection import HubConnection
from heliostat_web.pages import ROUTES
from heliostat_web.upstream import Target
from tests.hub import company
from tests.hub.rig import READ_TOKEN, hour, report, running_hub, status, step
from tests.hub.test_conditions import waiting
from tests.hub.test_search import running
from tests.hub_sender.test_beside_scaling import Cluster
from tests.web.visitor import bearer, of_hub, visiting

PATHS = [each.path for each in ROUTES]
SUBJECTS = {"/node": {"id": "cpu-1"}, "/job": {"name": "tune"}, "/decision": {"id": "d" * 32}}
KEYS = {
    "/": "q team show sort page namespace cluster",
    "/cluster": "since until namespace cluster",
    "/nodes": "q type state page",
    "/node": "id",
    "/job": "name",
    "/decision": "id",
    "/costs": "by idle rows since until namespace cluster",
    "/costs.csv": "by since cluster",
    "/savings": "show cluster",
    "/models": "show page cluster",
}
BAD_TEXTS = "\0", "/", "x" * 5000
BAD_TIMES = "0s", "nan", "9" * 30 + "d", "1970-01-01", "0001-01-01T00:00+23:59", "9999-12-31"
BAD_VALUES = {"since": BAD_TIMES, "until": BAD_TIMES, "page": ("²", "-1", "0", "9" * 5000)}


def words(answer):
    main = re.search(r"<main.*</main>", answer.text, re.DOTALL)[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", main)).split())


async def every_page(client, may_fail=(), **scope):
    """The words on each. What is to be explained need not exist."""
    found = {}
    for path in PATHS:
        answer = await client.get(path, params=scope | SUBJECTS.get(path, {}))
        allowed = (200, 404) if path in SUBJECTS else (200,)
        assert answer.status_code in (*allowed, *may_fail), (path, words(answer))
        if path != "/costs.csv":
            found[path] = words(answer)
            assert not re.search(r"\b(None|nan|1970)\b", found[path]), (path, found[path])
    return found


async def try_bad_values(client, **scope):
    assert sorted(KEYS) == sorted(PATHS)
    wrong = []
    for path, keys in KEYS.items():
        for key in keys.split():
            for value in BAD_VALUES.get(key, BAD_TEXTS):
                answer = await client.get(path, params=scope | {key: value})
                is_refused = answer.status_code in (400, 404) and 'id="problem"' in answer.text
                if answer.status_code != 200 and not is_refused:
                    wrong.append((path, key, value[:40], answer.status_code))
    assert wrong == []


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with company.company_hub(tmp_path_factory.mktemp("hub")) as running:
        yield running


@pytest.fixture
async def client(hub):
    async with visiting(Target(hub=HubConnection(hub.address, ca_file=hub.ca_file))) as visitor:
        visitor.headers.update(bearer(READ_TOKEN))
        yield visitor


@pytest.fixture
async def stack(tmp_path, monkeypatch):
    """One Heliostat, with a client of its site as `client`."""
    it = Cluster(tmp_path / "cluster", monkeypatch)
    async with it.run(None), visiting(Target(it.peer.address)) as it.client:
        it.client.headers.update(bearer(READ_TOKEN))
        yield it


async def test_hub_to_which_nothing_has_reported(tmp_path):
    async with running_hub(tmp_path) as hub, visiting(of_hub(hub)) as client:
        client.headers.update(bearer(READ_TOKEN))
        pages = await every_page(client, may_fail=[400])
    assert "No cluster that you may read has reported yet" in pages["/"]
    assert "Nothing is on record" in pages["/costs"]
    assert "No LLM deployment is known" in pages["/models"]
    assert "Heliostat looks for" in pages["/savings"]
    for path in ("/cluster", "/nodes", *SUBJECTS):
        assert "choose it under Clusters" in pages[path]


@pytest.mark.parametrize(
    ("cluster", "on_overview", "on_nodes"),
    [
        (company.EMPTY, "Nothing happened", "no list of its nodes"),
        (company.FIRST_ETL, "This cluster ended", "has ended"),
        (company.LOST, "never said that it was shutting down", "has stopped reporting"),
        (company.FORGOTTEN, "Silent", "has stopped reporting"),
        (company.NOTEBOOKS, company.NO_PATCH, "no list of its nodes"),
        (company.TRAIN, company.NO_GPU, "no list of its nodes"),
        (company.CHAT, "nothing waits", "cpu-1"),
    ],
    ids=["empty", "ended", "silent", "silent for days", "unhealthy", "stuck", "healthy"],
)
async def test_cluster_on_a_hub(client, cluster, on_overview, on_nodes):
    pages = await every_page(client, namespace=cluster.namespace, cluster=cluster.uid)
    assert on_overview in pages["/cluster"]
    assert on_nodes in pages["/nodes"]
    assert "cannot be shown" not in str(pages)


async def test_cluster_that_has_ended_offers_no_command(client):
    text = words(await client.get("/savings", params={"cluster": company.FIRST_ETL.uid}))
    assert ("minReplicas: 0" in text, "patch raycluster" in text) == (True, False)


async def test_cluster_that_is_paused_or_has_sent_no_status(stack, tmp_path):
    await stack.beat("head")
    await stack.peer.call(stack.autoscaler.Pause, PauseRequest(reason="an upgrade"))
    paused = await stack.until(stack.status, lambda x: "an upgrade" in str(x.standing), "a pause")
    assert "an upgrade" in (await every_page(stack.client))["/"]
    async with running_hub(tmp_path / "hub") as hub, visiting(of_hub(hub)) as client:
        client.headers.update(bearer(READ_TOKEN))
        await hub.report(report("paused", status=status(standing=paused.standing)))
        await hub.report(report("new"))
        pages = await every_page(client, cluster="paused")
        assert all("an upgrade" in pages[each] for each in ("/", "/cluster"))
        overview = (await every_page(client, cluster="new"))["/cluster"]
        assert ("not reported its status" in overview, "Unhealthy" in overview) == (True, False)


async def test_one_heliostat_that_starts_works_and_then_loses_its_provider(stack):
    pages = await every_page(stack.client, may_fail=[503])
    # The first round may end before or after the page is read.
    assert "Unhealthy" in pages["/"] or "no node has sent a heartbeat yet" in pages["/"]
    assert "Nothing is on record" in pages["/costs"]
    await stack.beat("head", waiting=[(1, {"CPU": 4})])
    await stack.until_states(STARTING=1)
    await stack.until(stack.status, lambda x: x.healthy and x.node_types, "a plan")
    pages = await every_page(stack.client)
    assert ("Healthy" in pages["/"], "launch 1 x cpu" in pages["/"]) == (True, True)
    stack.cloud.listing_fails = True
    stack.cloud.version.advance()
    await stack.until(stack.status, lambda x: not x.healthy, "the failure")
    pages = await every_page(stack.client, may_fail=[503])
    assert re.search("Unhealthy.*the fake cloud is down", pages["/"])


async def test_bad_values_on_a_hub_are_refused_in_words(client):
    await try_bad_values(client, cluster=company.CHAT.uid)


async def test_bad_values_on_one_heliostat_are_refused_in_words(stack):
    await stack.beat("head")
    await stack.until(stack.status, lambda x: x.healthy, "a plan")
    await try_bad_values(stack.client)


async def test_a_job_of_which_a_hub_has_only_the_cost_is_not_said_to_hold_nothing(tmp_path):
    async with running_hub(tmp_path) as hub, visiting(of_hub(hub)) as client:
        await hub.report(report(status=status(), cost_steps=[step(hour(), 12, job="tune")]))
        query = {"cluster": "train", "name": "tune"}
        said = words(await client.get("/job", params=query, headers=bearer(READ_TOKEN)))
    assert said.count("the hub has only its cost") == 1
    assert "Cost so far 12.00" in said
    assert "holds no resources" not in said


async def test_work_that_a_pause_leaves_waiting_is_not_said_to_have_a_node_coming(stack):
    await stack.beat("head")
    await stack.peer.call(stack.autoscaler.Pause, PauseRequest(reason="an upgrade"))
    await stack.beat("head", waiting=[(2, {"CPU": 4})])
    await stack.until(stack.status, lambda x: x.plan.launches, "a plan")
    overview = words(await stack.client.get("/"))
    assert "Not acting" in overview.partition("provider")[0]
    assert "Waiting 2 2 with no node on its way" in overview
    assert "wait: scaling is paused; if Heliostat acted, it would launch nodes" in overview


async def test_search_for_a_job_on_a_shared_cluster_leads_to_its_page(tmp_path):
    names = ["finetune <b>&x=#1", *(f"finetune-{n}" for n in range(4))]
    async with running_hub(tmp_path) as hub, visiting(of_hub(hub)) as client:
        client.headers.update(bearer(READ_TOKEN))
        await hub.report(running(names, "shared"))
        await hub.report(running(["eval"], "other"))
        found = await client.get("/?q=finetune")
        links = re.findall(r'href="(/job[^"]*)"', found.text)
        for name, link in zip(names[:3], links, strict=True):
            page = await client.get(html.unescape(link))
            assert f"Job {name} has been waiting" in words(page)
        missed = words(await client.get("/?q=pretrain"))
    assert f"{names[0]} , finetune-0 , finetune-1 and 2 more" in words(found)
    assert "other" not in words(found)
    assert "found only while a running cluster reports them" in missed


async def test_healthy_row_says_why_its_work_waits(tmp_path):
    failing = status(
        demand=waiting().demand, backoffs=[{"node_type": "gpu", "message": "no quota"}]
    )
    failing.node_types.add(name="gpu", starting=1)
    paused = {"hold": {"message": "it is paused"}}
    async with running_hub(tmp_path) as hub, visiting(of_hub(hub)) as client:
        client.headers.update(bearer(READ_TOKEN))
        await hub.report(report("failing", status=failing))
        await hub.report(report("misfit", status=waiting(standing=paused)))
        await hub.report(report("fine", status=status()))
        said = words(await client.get("/?show=healthy"))
    assert 'Waiting: launches of node type "gpu" fail: no quota' in said
    assert "Waiting: 5 x {8 GPU} cannot start: no node type has a GPU Note: it is paused" in said
    assert (said.count("Waiting:"), "Need attention 0" in said) == (2, True)
