"""Which pool an update means, and what it may not change."""

import pytest

from heliostat.errors import InvalidInputError, RefusedError
from tests.vertex.orders import CPU, L4, T4, bounded, create, plan_update, sized, update, workers

START = workers(sized(CPU, 2), sized(T4, 2), sized(L4, 3), labels={"team": "ml"})
RESIZES = {
    "in another order": ([sized(L4, 5), sized(T4, 1)], [3, 1, 5]),
    "by id": ([{"pool_id": "worker-pool3", "node_count": 7}], [3, 2, 7]),
    "by accelerator alone": ([{"accelerator_type": "NVIDIA_L4", "node_count": 1}], [3, 2, 1]),
    "by the default machine": ([{"node_count": 4}], [5, 2, 3]),
    "the head's pool to none": ([sized(CPU, 0)], [1, 2, 3]),
    "the head's pool in parts": ([sized(CPU, 2), sized(CPU, 3)], [6, 2, 3]),
    "no count": ([CPU, T4, sized(L4, 4)], [3, 2, 4]),
}
REFUSALS = {
    "cannot shrink worker-pool2": workers(sized(T4, 0)),
    "must not be negative": workers(sized(CPU, -1)),
    "did you mean 'worker-pool2'": workers({"pool_id": "workerpool2"}),
    "cannot add or reshape": workers({**T4, "accelerator_count": 2}),
    "named twice": workers(T4, {"pool_id": "worker-pool2"}),
    "cannot make it autoscale": workers(bounded(T4, 1, 3)),
    "machine_type: cannot be changed": workers({**L4, "pool_id": "worker-pool2"}),
    "boot_disk_size_gb: cannot be changed": workers({**T4, "boot_disk_size_gb": 200}),
    "custom_image: cannot be changed": workers({**T4, "custom_image": "mine"}),
    "custom_images.worker: cannot be changed": {"custom_images": {"worker": "mine"}},
    "head_node_type.machine_type: cannot": {"head_node_type": T4},
    "head_node_type.node_count: cannot": {"head_node_type": sized(CPU, 2)},
    'the cluster has "2.47"': {"ray_version": "2.42"},
    "labels: cannot be changed": {"labels": {"team": "web"}},
    "network: cannot be changed": {"network": "vpc"},
    "psc_interface_config: cannot": {"psc_interface_config": {"network_attachment": "a"}},
    "the cluster has true": {"enable_logging": False},
    "the cluster has workers": workers(),
}


@pytest.mark.parametrize("name", RESIZES)
async def test_counts_reach_the_pools_that_are_meant(vertex, backend, name):
    entries, counts = RESIZES[name]
    await create(backend, START)
    order = await update(backend, workers(*entries))
    assert (list(vertex.counts("demo").values()), order.changes_nothing) == (counts, False)


@pytest.mark.parametrize("words", REFUSALS)
async def test_what_vertex_cannot_do_is_refused(backend, words):
    await create(backend, START)
    with pytest.raises(InvalidInputError, match=words):
        await plan_update(backend, REFUSALS[words])


async def test_twin_pools_are_resized_by_id(vertex, backend):
    await create(backend, workers(T4, T4))
    with pytest.raises(InvalidInputError, match=r"worker-pool1 .* worker-pool2"):
        await plan_update(backend, workers(sized(T4, 2)))
    await update(backend, workers({**sized(T4, 2), "pool_id": "worker-pool2"}))
    assert list(vertex.counts("demo").values()) == [1, 1, 2]


async def test_a_head_alone_can_get_workers(vertex, backend):
    await create(backend, workers())
    await update(backend, workers(sized(CPU, 2), head_only=True))
    assert vertex.counts("demo") == {"head-node": 3}


@pytest.mark.parametrize("entry", [sized(T4, 1), sized(bounded(T4, 0, 4), 3), bounded(T4, 0, 5)])
async def test_an_autoscaling_pool_takes_no_count_and_no_new_bounds(backend, entry):
    await create(backend, workers(bounded(T4, 0, 4)))
    with pytest.raises(InvalidInputError, match=r"scales worker-pool1 itself|cannot be changed"):
        await plan_update(backend, workers(entry))


async def test_growth_past_the_peering_band_is_warned_of(backend):
    await create(backend, workers(sized(T4, 4), network="vpc"))
    assert not (await plan_update(backend, workers(sized(T4, 7)))).warnings
    [warning] = (await plan_update(backend, workers(sized(T4, 8)))).warnings
    assert "refuse 9 nodes unless the cluster was created with more than 8" in warning


async def test_a_cluster_that_is_changing_is_not_resized(vertex, backend):
    await create(backend, START)
    vertex.hold = True
    await update(backend, workers(sized(T4, 5)))
    with pytest.raises(RefusedError, match="UPDATING"):
        await plan_update(backend, workers(sized(L4, 5)))
