"""Real Ray nodes stand for the pool's machines. They do not say which pool they belong to."""

import asyncio
import contextlib

import pytest

from heliostat.model.provider import Change, GroupChange, Phase
from heliostat_instances.providers.process.head import LocalHead
from heliostat_instances.providers.process.provider import ProcessProvider
from tests.e2e import cluster as e2e
from tests.support.values import node_type, spec_of
from tests.support.waiting import wait_until
from tests.vertex.scaling import OPT_IN
from tests.vertex.site import HEAD, NAME, PROVIDER, pool, resource, write_config
from tests.vertex.standin import UPDATE

pytestmark = pytest.mark.ray

POOL = "worker-pool1"
LIMITS = {POOL: {"min_workers": 1, "max_workers": 4}}
MACHINES = spec_of(node_type("unnamed", {"CPU": 2}))


async def set_machines(cluster, count):
    nodes = cluster.state_dir / "nodes"
    machines = ProcessProvider(e2e.NAME, cluster.gcs_address, nodes, env=cluster.head.env)
    seen = await machines.observe()
    up = [each.id for each in seen.instances if each.phase is not Phase.DELETING]
    group = GroupChange(count, tuple(up[count:]))
    await machines.apply(Change(seen.revision, {"unnamed": group}), MACHINES)
    await machines.close()


def test_tasks_grow_a_pool_which_shrinks_only_when_idle_and_with_the_opt_in(vertex, tmp_path):
    vertex.store(resource(pool(HEAD, "n1-standard-16", 1), pool(POOL, "e2-standard-2", 1)))
    with LocalHead() as head, contextlib.closing(e2e.Cluster(head, tmp_path)) as cluster:
        vertex.on_counts = lambda _, counts: asyncio.run(set_machines(cluster, counts[POOL]))
        asyncio.run(set_machines(cluster, 1))
        write_config(cluster.config, LIMITS)
        cluster.env["HELIOSTAT_VERTEX_ENDPOINT"] = vertex.address
        cluster.run()
        cluster.driver("start_actor", name="resident", num_cpus=2)
        cluster.driver("submit_tasks", count=1, num_cpus=2)
        cluster.wait_for_tasks(1)
        assert cluster.driver("count_call", name="resident") == 1
        cluster.driver("finish_tasks")
        wait_until(lambda: "has to stay" in str(cluster.plan().kept), "the idle node to stay")
        assert (vertex.counts(NAME)[POOL], len(vertex.sent(UPDATE))) == (2, 1)
        assert cluster.driver("count_call", name="resident") == 2
        cluster.driver("kill_actor", name="resident")
        wait_until(lambda: "SHRINK_NOT_ALLOWED" in str(cluster.plan().kept), "the pool to stay")
        # Vertex AI could have taken either node from under work that arrives now.
        for name in ("first", "second"):
            cluster.driver("start_actor", name=name, num_cpus=2)
            assert cluster.driver("count_call", name=name) == 1
        assert (vertex.counts(NAME)[POOL], len(vertex.sent(UPDATE))) == (2, 1)
        for name in ("first", "second"):
            cluster.driver("kill_actor", name=name)
        write_config(cluster.config, LIMITS, provider=PROVIDER | {"heliostat": OPT_IN})
        wait_until(lambda: len(cluster.live_workers()) == 1, "one node to go")
        assert (vertex.counts(NAME)[POOL], len(vertex.sent(UPDATE))) == (1, 2)
