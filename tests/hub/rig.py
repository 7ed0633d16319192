"""A hub in the test's own event loop, a hub as a process, and a maker of reports.

async with running_hub(tmp_path) as hub:
    await hub.report(report("train", "vision", status=status(), cost_steps=[step(hour(), 2)]))
    (cluster,) = (await hub.clusters()).clusters
"""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
import uuid

from heliostat.api.autoscaler.v1 import autoscaler_pb2, savings_pb2
from heliostat.api.hub.v1 import hub_pb2, hub_pb2_grpc, report_pb2
from heliostat.api.telemetry.v1 import (
    cost_pb2,
    cost_pb2_grpc,
    models_pb2,
    telemetry_pb2,
    telemetry_pb2_grpc,
    timeline_pb2,
)
from heliostat.api.telemetry.v1.cluster_info_pb2 import ClusterInfo
from heliostat.rpc.auth import Security, Tls
from heliostat.rpc.channel import Peer
from heliostat.wire.cost import write_range
from heliostat.wire.times import timestamp
from heliostat_server.hub import assemble_hub
from heliostat_server.hub_server import HubSecurity
from heliostat_server.hub_settings import HubSettings
from tests.support.ports import free_address
from tests.support.waiting import wait_until

TOKEN = "the-hubs-full-token"
READ_TOKEN = "the-hubs-read-token"
HOUR_S, DAY_S = 3600, 86_400
MARK = "0123456789abcdef"


def info(name="train", namespace="vision", **fields):
    """The uid follows from the namespace and the name, unless it is given."""
    uid = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{namespace}/{name}"))
    return ClusterInfo(name=name, namespace=namespace, **{"uid": uid, "team": namespace} | fields)


def report(cluster="train", namespace="vision", **parts):
    """`cluster` is a name or a `ClusterInfo`."""
    cluster = info(cluster, namespace) if isinstance(cluster, str) else cluster
    usual = {"ledger_id": "ledger-1", "version": "1.2.3", "send_time": timestamp(time.time())}
    return report_pb2.ReportRequest(cluster=cluster, **usual | parts)


def status(per_hour=1.0, nodes=2, **fields):
    usual = {
        "healthy": not fields.get("problem"),
        "node_types": [{"name": "cpu", "busy": nodes, "configured": True, "max_workers": 10}],
        "cost": {"per_hour": per_hour, "idle_per_hour": per_hour / 4, "idle_share": 0.25},
    }
    return autoscaler_pb2.Status(**usual | fields)


def savings(*per_month):
    each = [
        savings_pb2.Saving(
            kind="idle_timeout", summary=f"It saves {x}.", per_month=x, per_hour=x / 730
        )
        for x in per_month
    ]
    return savings_pb2.ListSavingsResponse(savings=each, per_month=sum(per_month))


def models(*deployments):
    records = [
        models_pb2.ModelRecord(model={"application": "chat", "deployment": each}, reported=True)
        for each in deployments
    ]
    return report_pb2.ModelList(records=records)


def explanations(jobs=(), nodes=()):
    """Each job has waited for an hour. Each node costs 2 an hour, and has held an actor as long."""
    since_s = time.time() - HOUR_S
    age, cost = f"{MARK}(since {since_s:.6f})", f"{MARK}(cost {since_s:.6f} 0.5)"
    found = report_pb2.Explanations(time=timestamp(time.time()), mark=MARK)
    for name in jobs:
        why = {"message": "cpu is at its maximum"}
        found.jobs.jobs.add(name=name, pending_since_time=timestamp(since_s), pending_reason=why)
        found.of_jobs[name].work.add(name=name, message=f"job {name} has been waiting for {age}")
    for number, name in enumerate(nodes):
        node = found.nodes.nodes.add(id=name, node_type="cpu", state="busy", ip=f"10.0.0.{number}")
        node.cost_per_hour, node.cost_so_far, node.reason.message = 2, 2, "tasks are running"
        answer = found.of_nodes[name]
        answer.instance_id, answer.node_type, answer.summary = name, "cpu", f"{name} stays"
        answer.chains.add().steps.add(reason={"message": "the node stays until that work ends"})
        message = f"actor a; started {age} ago; {cost} so far"
        answer.holders.add(message=message, cost_so_far=0.5, accrual_per_hour=0.5)
    found.nodes.total = len(nodes)
    return found


def event(event_id, time_s=None, message="a node is needed", **fields):
    usual = {"kind": telemetry_pb2.EVENT_KIND_LAUNCH, "reason": {"message": message}}
    moment = timestamp(time.time() if time_s is None else time_s)
    return telemetry_pb2.Event(id=str(event_id), time=moment, **usual | fields)


def hour(ago=1):
    """The start of the UTC hour that is this many before the present one."""
    return (int(time.time()) // HOUR_S - ago) * HOUR_S


def step(start_s, busy, idle=0.0, *, team="", job="job-1", covered_s=None, length_s=HOUR_S):
    """One job holds all that is `busy`. Both are amounts of money, at 1 for a node-hour."""
    work = {"node_type": "cpu", "activity": cost_pb2.ACTIVITY_BUSY}
    work |= {"cost": busy, "node_hours": busy}
    waste = work | {"activity": cost_pb2.ACTIVITY_IDLE_TIMEOUT, "cost": idle, "node_hours": idle}
    return report_pb2.CostStep(
        range=write_range(start_s, start_s + length_s),
        covered=[write_range(start_s, start_s + (covered_s or length_s))],
        entries=[each for each in (work, waste) if each["cost"]],
        charges=[work | {"job": job, "team": team}] if busy else [],
    )


def finish(steps):
    """The result of a query that comes in steps."""
    while True:
        try:
            next(steps)
        except StopIteration as done:
            return done.value


class HubClient:
    """The keyword arguments of each query are its request's fields."""

    def __init__(self, peer):
        self.peer = peer
        self.address = peer.address
        self.stub = hub_pb2_grpc.HubServiceStub(peer.channel)
        self.cost_stub = cost_pb2_grpc.CostServiceStub(peer.channel)
        self.events_stub = telemetry_pb2_grpc.TelemetryServiceStub(peer.channel)

    @contextlib.asynccontextmanager
    async def as_caller(self, token=TOKEN):
        """Another client, with a connection of its own."""
        async with Peer("the hub", self.address, Security(token, self.peer.security.tls)) as peer:
            yield HubClient(peer)

    async def call(self, method, request):
        return await self.peer.call(method, request, timeout_s=120)

    async def report(self, request):
        return await self.call(self.stub.Report, request)

    async def clusters(self, **fields):
        return await self.call(self.stub.ListHubClusters, hub_pb2.ListHubClustersRequest(**fields))

    async def cluster(self, cluster, **fields):
        request = hub_pb2.GetHubClusterRequest(cluster=cluster, **fields)
        return await self.call(self.stub.GetHubCluster, request)

    async def nodes(self, cluster="train", namespace="", **query):
        request = hub_pb2.ListHubNodesRequest(cluster=cluster, namespace=namespace, query=query)
        return await self.call(self.stub.ListHubNodes, request)

    async def jobs(self, cluster="train", namespace="", **query):
        request = hub_pb2.ListHubJobsRequest(cluster=cluster, namespace=namespace, query=query)
        return await self.call(self.stub.ListHubJobs, request)

    async def explain(self, subject, cluster="train", **fields):
        request = hub_pb2.ExplainOnHubRequest(cluster=cluster, subject=subject, **fields)
        return await self.call(self.stub.ExplainOnHub, request)

    async def savings(self, **fields):
        return await self.call(self.stub.ListHubSavings, hub_pb2.ListHubSavingsRequest(**fields))

    async def models(self, **fields):
        return await self.call(self.stub.ListHubModels, hub_pb2.ListHubModelsRequest(**fields))

    async def budgets(self):
        return await self.call(self.stub.ListBudgets, hub_pb2.ListBudgetsRequest())

    async def cost(self, **fields):
        return await self.call(self.cost_stub.GetCost, cost_pb2.GetCostRequest(**fields))

    async def series(self, **fields):
        request = cost_pb2.GetCostSeriesRequest(**fields)
        return await self.call(self.cost_stub.GetCostSeries, request)

    async def timeline(self, cluster, **fields):
        request = timeline_pb2.GetTimelineRequest(cluster=cluster, **fields)
        return await self.call(self.events_stub.GetTimeline, request)

    async def events(self, **fields):
        """Of all pages."""
        request = telemetry_pb2.ListEventsRequest(**{"page_size": 1000} | fields)
        found = []
        while True:
            page = await self.call(self.events_stub.ListEvents, request)
            found += page.events
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token

    async def backup(self):
        parts = self.peer.stream(self.stub.Backup, hub_pb2.BackupRequest(), timeout_s=120)
        return b"".join([each.data async for each in parts])


@contextlib.asynccontextmanager
async def running_hub(state_dir, security=None, **settings):
    """Yields a `HubClient` with the full token, whose `service` is the `HubService`.

    By default it has no TLS, and so also runs in virtual time. `security` is a `HubSecurity`, and
    `settings` are those of `HubSettings`.
    """
    security = security or HubSecurity(Security(TOKEN, read_token=READ_TOKEN), plaintext=True)
    chosen = HubSettings(**{"listen": free_address(), "state_dir": state_dir} | settings)
    stop = asyncio.Event()
    async with assemble_hub(chosen, security) as (host, services):
        tls = host.ca_file and Tls.load(None, None, host.ca_file)
        async with Peer("the hub", chosen.listen, Security(security.security.token, tls)) as peer:
            serving = asyncio.create_task(host.serve(services, stop))
            try:
                await asyncio.wait_for(peer.channel.channel_ready(), 30)
                client = HubClient(peer)
                client.service, client.host = services[0], host
                yield client
            finally:
                stop.set()
                await serving


class HubProcess:
    """`heliostat hub` with its own certificate. It can be stopped and started again.

    `env` has the variables with which any `heliostat` command or sender reaches it.
    """

    def __init__(self, folder, *flags, state_dir=None, prefix=()):
        folder.mkdir(parents=True, exist_ok=True)
        self.state_dir = state_dir or folder / "state"
        self.address = free_address()
        self.log_file = folder / "hub.log"
        self.ca_file = None if "--plaintext" in flags else self.state_dir / "tls" / "ca.crt"
        self.env = {"HELIOSTAT_HUB": self.address, "HELIOSTAT_HUB_TOKEN": TOKEN}
        if self.ca_file:
            self.env["HELIOSTAT_HUB_CA_FILE"] = str(self.ca_file)
        else:
            self.env["HELIOSTAT_HUB_PLAINTEXT"] = "1"
        self._command = [*prefix, sys.executable, "-m", "heliostat_cli", "hub", *map(str, flags)]
        self._command += ["--listen", self.address, "--state-dir", str(self.state_dir)]
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop(signal.SIGKILL)
            raise
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)

    def start(self):
        tokens = {"HELIOSTAT_TOKEN": TOKEN, "HELIOSTAT_READ_TOKEN": READ_TOKEN}
        with self.log_file.open("w") as log:
            self.process = subprocess.Popen(self._command, env=os.environ | tokens, stderr=log)

        def is_listening():
            assert self.process.poll() is None, self.log()
            return '"listening"' in self.log()

        wait_until(is_listening, "the hub to listen", timeout_s=120)

    def stop(self, number=signal.SIGTERM):
        """Returns its exit status."""
        self.process.send_signal(number)
        return self.process.wait(60)

    def log(self):
        return self.log_file.read_text()

    @contextlib.asynccontextmanager
    async def client(self, token=TOKEN):
        tls = self.ca_file and Tls.load(None, None, self.ca_file)
        async with Peer("the hub", self.address, Security(token, tls)) as peer:
            yield HubClient(peer)
