"""Leader election on the real API server."""

import asyncio
import contextlib
import ssl
import time

import httpx2
import lightkube
import pytest
from lightkube.config.kubeconfig import KubeConfig

from heliostat.errors import InvalidInputError
from heliostat.kubernetes.lease import Lease
from tests.support.waiting import eventually

# Long enough that a busy machine does not lose it by accident, and never waited for.
LONG_S = 15
SHORT_S = 2


class Line(httpx2.AsyncBaseTransport):
    """A candidate's link to the API server, which can be made to hang."""

    def __init__(self, api_server):
        self.up = asyncio.Event()
        self.up.set()
        self._real = httpx2.AsyncHTTPTransport(
            verify=ssl.create_default_context(cafile=api_server.ca_file)
        )

    async def handle_async_request(self, request):
        await self.up.wait()
        return await self._real.handle_async_request(request)

    async def aclose(self):
        await self._real.aclose()


class Candidate:
    def __init__(self, api_server, namespace, identity, duration_s, token, on_change):
        self.identity = identity
        self.line = Line(api_server)
        config = KubeConfig.from_file(api_server.kubeconfig(token))
        self.client = lightkube.AsyncClient(config, transport=self.line, trust_env=False)
        self.lease = Lease(self.client, namespace, "leader", identity, duration_s, on_change)
        self.task = asyncio.create_task(self.lease.run())

    async def stop(self):
        self.line.up.set()
        self.task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self.task


class Election:
    def __init__(self, api_server, namespace):
        self.api_server, self.namespace = api_server, namespace
        self.path = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self.candidates = []
        self.history = []
        """Who believed that they held it, at each change."""

    def enter(self, identity, duration_s, token=None):
        candidate = Candidate(
            self.api_server, self.namespace, identity, duration_s, token, self._note
        )
        self.candidates.append(candidate)
        return candidate

    def leaders(self):
        return [each.identity for each in self.candidates if each.lease.held]

    def stored(self):
        return self.api_server.request("GET", f"{self.path}/leader")["spec"]

    def _note(self):
        if self.history[-1:] != [self.leaders()]:
            self.history.append(self.leaders())


@pytest.fixture
async def election(api_server, namespace):
    election = Election(api_server, namespace)
    yield election
    for candidate in election.candidates:
        await candidate.stop()
        await candidate.client.close()
    assert all(len(leaders) <= 1 for leaders in election.history)


async def test_one_of_three_wins_and_all_agree_who(election):
    three = [election.enter(name, LONG_S) for name in "abc"]
    (winner,) = await eventually(election.leaders, "a leader")
    await eventually(lambda: all(each.lease.holder == winner for each in three), "agreement")
    assert election.leaders() == [winner]
    assert election.stored()["holderIdentity"] == winner
    assert [each.lease.problem for each in three] == [None] * 3


async def test_cancelled_leader_releases_it(election):
    leader = election.enter("a", 3600)
    await eventually(lambda: leader.lease.held, "a leader")
    await leader.stop()
    assert not leader.lease.held
    assert not election.stored().get("holderIdentity")
    successor = election.enter("b", 3600)
    await eventually(lambda: successor.lease.held, "a successor, long before the hour is up")
    assert election.stored()["leaseTransitions"] == 1


async def test_cancelled_standby_leaves_the_leader_alone(election):
    leader = election.enter("a", LONG_S)
    await eventually(lambda: leader.lease.held, "a leader")
    standby = election.enter("b", LONG_S)
    await eventually(lambda: standby.lease.holder == "a", "the standby to look")
    await standby.stop()
    assert election.stored()["holderIdentity"] == "a"


async def test_leader_that_is_cut_off_steps_down_before_the_takeover_and_recovers(election):
    first = election.enter("a", SHORT_S)
    await eventually(lambda: first.lease.held, "a leader")
    first.line.up.clear()
    second = election.enter("b", LONG_S)
    await eventually(lambda: second.lease.held, "the takeover")
    assert election.history[-3:] == [["a"], [], ["b"]]
    await eventually(lambda: "did not answer" in (first.lease.problem or ""), "the problem")

    first.line.up.set()
    await eventually(lambda: (first.lease.holder, first.lease.problem) == ("b", None), "recovery")
    await second.stop()
    await eventually(lambda: first.lease.held, "the first to lead again")


@pytest.mark.parametrize("year", [2001, 2999])
async def test_times_written_by_another_clock_are_not_trusted(election, year):
    spec = {
        "holderIdentity": "other",
        "leaseDurationSeconds": 1,
        "renewTime": f"{year}-01-01T00:00:00.000000Z",
    }
    election.api_server.request(
        "POST", election.path, {"metadata": {"name": "leader"}, "spec": spec}
    )
    began = time.monotonic()
    candidate = election.enter("a", LONG_S)
    await eventually(lambda: candidate.lease.held, "the takeover")
    assert time.monotonic() - began >= spec["leaseDurationSeconds"]


async def test_leader_renews_and_makes_a_deleted_lease_again(election):
    leader = election.enter("a", SHORT_S)
    await eventually(lambda: leader.lease.held, "a leader")
    first = election.stored()
    await eventually(lambda: election.stored()["renewTime"] != first["renewTime"], "a renewal")
    assert election.stored()["acquireTime"] == first["acquireTime"]
    election.api_server.request("DELETE", f"{election.path}/leader")
    (made,) = await eventually(
        lambda: election.api_server.request("GET", election.path)["items"], "a new Lease"
    )
    assert made["spec"]["holderIdentity"] == "a"


async def test_missing_permission_is_named(election):
    token = election.api_server.default_role_account(election.namespace, "sidecar")
    candidate = election.enter("a", LONG_S, token)
    problem = await eventually(lambda: candidate.lease.problem, "a problem")
    assert "forbidden" in problem
    assert f"{election.namespace}/leader" in problem
    assert not candidate.lease.held
    assert not candidate.task.done()


@pytest.mark.parametrize(("identity", "duration_s"), [("", 15), ("a", 0), ("a", float("nan"))])
def test_bad_settings_are_refused(identity, duration_s):
    with pytest.raises(InvalidInputError):
        Lease(None, "default", "leader", identity, duration_s)
