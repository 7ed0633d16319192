"""What each kind of token gets from a real hub."""

import asyncio
import json

import grpc
import pytest
from google.protobuf.json_format import MessageToDict
from grpc_reflection.v1alpha import reflection_pb2

from heliostat.api.hub.v1 import hub_pb2
from heliostat.api.telemetry.v1 import cost_pb2, telemetry_pb2
from heliostat.config.followed_files import POLL_S
from heliostat.errors import HeliostatError, PermissionDeniedError, UnauthenticatedError
from heliostat.explain.clock_marks import pack
from heliostat.rpc.auth import Security
from heliostat_server import hub_server
from heliostat_server.hub_server import HubSecurity
from heliostat_telemetry.hub.service_accounts import ServiceAccounts
from tests.cli.processes import heliostat
from tests.cli.test_grpcurl import grpcurl
from tests.hub import rig
from tests.hub.rig import READ_TOKEN, TOKEN, running_hub
from tests.security.calls import HEALTH, OWN_CONNECTION
from tests.security.signed_tokens import Issuer

READER = "the-token-of-a-reader"
READERS = f"readers: [{{name: vision-team, token: {READER}, namespaces: [vision, unused]}}]"
UNTIL_SILENT_S = 600
REFLECTION = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]

# Written out, so that a new method fails this test until someone has said who may call it.
EVERY_READER = {"full", "read-only", "reader"}
LET_IN = {
    "Report": {"full", "service account"},
    "ListHubClusters": EVERY_READER,
    "GetHubCluster": EVERY_READER,
    "ListHubNodes": EVERY_READER,
    "ListHubJobs": EVERY_READER,
    "ExplainOnHub": EVERY_READER,
    "ListHubSavings": EVERY_READER,
    "ListHubModels": EVERY_READER,
    "ListBudgets": EVERY_READER,
    "GetCost": EVERY_READER,
    "GetCostSeries": EVERY_READER,
    "ListEvents": EVERY_READER,
    "GetTimeline": EVERY_READER,
    "ServerReflectionInfo": EVERY_READER,
    "Backup": {"full"},
    "RecordCost": {"full"},
    "RecordEvents": {"full"},
    "RecordTimeline": {"full"},
}


@pytest.fixture
def security(tmp_path):
    (readers := tmp_path / "readers.yaml").write_text(READERS)

    def made(**settings):
        tokens = Security(TOKEN, read_token=READ_TOKEN)
        return HubSecurity(tokens, **{"plaintext": True, "readers_file": readers} | settings)

    return made


async def code_of(channel, path, token):
    headers = [("authorization", f"Bearer {token}")] if token else []
    try:
        async for _ in channel.unary_stream(path)(b"", timeout=30, metadata=headers):
            pass
    except grpc.aio.AioRpcError as error:
        return error.code().name
    return "OK"


async def test_every_method_against_every_kind_of_token(tmp_path, security, monkeypatch):
    issuer = Issuer()
    monkeypatch.setattr(hub_server, "_service_accounts", lambda *x: ServiceAccounts(issuer, *x))
    known = {
        "full": TOKEN,
        "read-only": READ_TOKEN,
        "reader": READER,
        "service account": issuer.token("vision"),
    }
    unknown = [None, "a guess", TOKEN[:-1], Issuer().token("vision")]
    async with (
        running_hub(tmp_path / "state", security(kubernetes_auth=True)) as hub,
        grpc.aio.insecure_channel(hub.address, OWN_CONNECTION) as channel,
    ):
        pool = hub_pb2.DESCRIPTOR.pool
        served = [pool.FindServiceByName(name) for name in hub.service.register(grpc.aio.server())]
        methods = [method for service in (*served, REFLECTION) for method in service.methods]
        assert {each.name for each in methods} == LET_IN.keys()
        for method in methods:
            path = f"/{method.containing_service.full_name}/{method.name}"
            assert {await code_of(channel, path, each) for each in unknown} == {"UNAUTHENTICATED"}
            codes = {kind: await code_of(channel, path, token) for kind, token in known.items()}
            denied = {kind for kind, code in codes.items() if code == "PERMISSION_DENIED"}
            assert known.keys() - denied == LET_IN[method.name], method.name
            assert not {"UNAUTHENTICATED", "INTERNAL", "UNKNOWN"} & {*codes.values()}, method.name
        assert await code_of(channel, HEALTH, None) == "OK"
        for_a_cluster = "/heliostat.api.autoscaler.v1.AutoscalerService/GetStatus"
        assert await code_of(channel, for_a_cluster, READER) == "UNIMPLEMENTED"


@pytest.mark.virtual_time
async def test_hub_without_kubernetes_auth_says_so_to_a_service_account(tmp_path):
    async with running_hub(tmp_path) as hub, hub.as_caller(Issuer().token("vision")) as sender:
        with pytest.raises(UnauthenticatedError, match="--kubernetes-auth"):
            await sender.report(rig.report())


def full_report(cluster, money, **status):
    return rig.report(
        cluster,
        status=rig.status(money, **status),
        savings=rig.savings(money),
        models=rig.models(f"{cluster.namespace}-model"),
        explanations=pack(rig.explanations([f"job-{money:g}"], [f"n-{money:g}"])),
        events=[rig.event(1, message=f"of {cluster.namespace}", decision_id="d1")],
        cost_steps=[rig.step(rig.hour(int(money)), money, money / 2, team=cluster.team)],
    )


def timeless(answer):
    """Without what changes as time passes: forecasts, and how long a cluster has been silent."""
    if isinstance(answer, hub_pb2.ExplainOnHubResponse) and answer.outdated:
        del answer.explanation.warnings[0]
    if isinstance(answer, hub_pb2.ListBudgetsResponse):
        return hub_pb2.ListBudgetsResponse(budgets=[{"team": x.team} for x in answer.budgets])
    return answer


async def all_answers(client, names):
    """To every kind of query, whether it names nothing or one of `names`."""
    queries = {("budgets",): client.budgets()}
    for name in ("", *names):
        events = telemetry_pb2.ListEventsRequest(cluster=name, page_size=1)
        queries |= {
            ("clusters", name): client.clusters(cluster=name, include_ended=True, page_size=1),
            ("search", name): client.clusters(query=name, include_ended=True, page_size=1),
            ("cluster", name): client.cluster(name),
            ("savings", name): client.savings(cluster=name, include_ended=True),
            ("models", name): client.models(cluster=name, include_ended=True, page_size=1),
            ("events", name): client.call(client.events_stub.ListEvents, events),
            ("nodes", name): client.nodes(name),
            ("jobs", name): client.jobs(name),
            ("timeline", name): client.timeline(name, end_time={"seconds": 2**32}),
        }
        for subject in ("job-30", "n-30", "n-50", "n-2", "job-1", "d1"):
            queries["explain", name, subject] = client.explain(subject, name)
        for by in cost_pb2.GroupBy.values():
            for share in {False, bool(by)}:
                query = client.cost(cluster=name, group_by=by, share_idle=share)
                queries["cost", name, by, share] = query
                asked = {"cluster": name, "group_by": by, "share_idle": share}
                queries["series", name, by, share] = client.series(query=asked, table_groups=9)
    answers = {}
    for key, query in queries.items():
        try:
            answers[key] = MessageToDict(timeless(await query))
        except HeliostatError as error:
            answers[key] = repr(error)
    return answers


@pytest.mark.virtual_time
async def test_nothing_in_another_namespace_changes_any_answer_to_a_limited_reader(
    tmp_path, security
):
    (budgets := tmp_path / "budgets.yaml").write_text("monthly: {vision: 100, speech: 200}")
    (policy := tmp_path / "policy.yaml").write_text("{}")
    own = rig.info("train", "vision")
    twin = rig.info("train", "speech", uid=own.uid)
    other = rig.info("transcribe", "speech", owner_kind="RayJob", owner_name="nightly")
    names = ["train", own.uid, "transcribe", "nightly", other.uid, "job-", "job-50"]
    async with (
        running_hub(tmp_path / "state", security(), budgets=budgets, policy=policy) as hub,
        hub.as_caller(READER) as reader,
    ):
        await hub.report(full_report(own, 2.0))
        await asyncio.sleep(UNTIL_SILENT_S)
        before, unlimited_before = await all_answers(reader, names), await all_answers(hub, names)
        await hub.report(full_report(twin, 30.0, problem="it cannot reach its GCS"))
        await asyncio.sleep(UNTIL_SILENT_S)
        in_euros = full_report(other, 50.0)
        in_euros.currency = "EUR"
        await hub.report(in_euros)
        policy.write_text("speech: much")
        await asyncio.sleep(4 * POLL_S)
        after, unlimited = await all_answers(reader, names), await all_answers(hub, names)

        assert after == before
        assert "speech" not in str(after)
        assert "of vision" in str(after["events", ""])
        assert [x["matchingJobs"] for x in after["search", "job-"]["clusters"]] == [["job-2"]]
        assert unlimited["search", "job-50"]["clusters"][0]["matchingJobs"] == ["job-50"]
        assert "speech" in unlimited["clusters", ""]["warnings"][0]
        changed = {key[0] for key in after if unlimited[key] != unlimited_before[key]}
        assert changed >= {"clusters", "cluster", "savings", "models", "events", "cost", "series"}
        assert changed >= {"timeline", "nodes", "jobs", "explain"}
        assert "speech" in str(unlimited["budgets",])
        assert [x["costPerHour"] for x in after["timeline", "train"]["points"]] == [2]
        for query in (reader.clusters, reader.savings, reader.models, reader.events, reader.cost):
            with pytest.raises(PermissionDeniedError, match="may not read the namespace 'speech'"):
                await query(namespace="speech")
        for query in (reader.cluster, reader.nodes, reader.jobs, reader.explain):
            with pytest.raises(PermissionDeniedError):
                await query("train", namespace="speech")
        with pytest.raises(PermissionDeniedError):
            await reader.series(query={"namespace": "speech", "group_by": "GROUP_BY_TEAM"})


@pytest.mark.virtual_time
async def test_reader_is_revoked_by_an_edit_and_a_broken_file_shows_as_a_warning(
    tmp_path, security
):
    async with running_hub(tmp_path / "state", security()) as hub, hub.as_caller(READER) as reader:
        await reader.clusters()
        (tmp_path / "readers.yaml").write_text(READERS[:-1])
        await asyncio.sleep(4 * POLL_S)
        (warning,) = (await hub.clusters()).warnings
        assert ("readers.yaml, line 1" in warning, READER in warning) == (True, False)
        await hub.report(rig.report())
        (tmp_path / "readers.yaml").write_text("readers: []")
        await asyncio.sleep(4 * POLL_S)
        with pytest.raises(UnauthenticatedError):
            await reader.clusters()


async def test_command_finds_the_ca_of_a_hub_at_its_address_on_this_machine(tmp_path, security):
    async with running_hub(tmp_path / "state", security(plaintext=False)) as hub:
        env = {"HELIOSTAT_TOKEN": READER}
        done = await asyncio.to_thread(heliostat, "cost", "--address", hub.address, env=env)
    assert (done.returncode, "From the hub" in done.stdout + done.stderr) == (0, True), done.stderr


async def test_grpcurl_finds_and_calls_the_hub_over_tls(tmp_path, security):
    async with running_hub(tmp_path / "state", security(plaintext=False)) as hub:
        await hub.report(rig.report("train", "vision"))
        await hub.report(rig.report("transcribe", "speech"))
        tls = ("-cacert", hub.host.ca_file)

        async def run(*words, flags=(*tls, "-H", f"authorization: Bearer {READER}")):
            return await asyncio.to_thread(grpcurl, hub.address, *words, flags=flags)

        assert "heliostat.api.hub.v1.HubService" in (await run("list")).stdout.split()
        answer = json.loads((await run("heliostat.api.hub.v1.HubService/ListHubClusters")).stdout)
        assert [each["info"]["name"] for each in answer["clusters"]] == ["train"]
        assert "Unauthenticated" in (await run("list", flags=tls)).stderr
