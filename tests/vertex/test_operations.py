"""Following an order to its end, also when replies or operations are lost."""

import pytest

from heliostat import errors
from heliostat_instances.clusters.backend import (
    ClusterChange,
    OperationKind,
    OperationProgress,
    State,
)
from tests.vertex.orders import CPU, REF, T4, create, plan_create, plan_update, sized, workers
from tests.vertex.standin import QUOTA, Code

pytestmark = pytest.mark.virtual_time

DONE = OperationProgress(done=True)


@pytest.fixture(params=OperationKind, ids=lambda kind: kind.name.lower())
async def order(request, vertex, backend):
    if request.param is OperationKind.CREATE:
        planned = await plan_create(backend, {})
    else:
        await create(backend, {})
        planned = ClusterChange(OperationKind.DELETE, REF)
    if request.param is OperationKind.UPDATE:
        planned = await plan_update(backend, workers(sized(CPU, 3)))
    vertex.hold = True
    return planned


async def test_an_order_is_done_when_vertex_has_finished(vertex, backend, order):
    handle = await backend.start(order)
    assert not (await backend.poll(order, handle)).done
    vertex.finish()
    assert await backend.poll(order, handle) == DONE


async def test_a_failed_operation_is_a_failure(vertex, backend, order):
    handle = await backend.start(order)
    vertex.fail(Code.RESOURCE_EXHAUSTED, "no machines left")
    progress = await backend.poll(order, handle)
    assert (progress.done, type(progress.error)) == (True, errors.LimitExceededError)
    assert "no machines left" in str(progress.error)


@pytest.mark.parametrize("counts_show_early", [False, True])
async def test_a_lost_reply_is_made_up_for_by_reading(vertex, backend, order, counts_show_early):
    vertex.counts_show_early = counts_show_early
    vertex.lose_reply()
    with pytest.raises(errors.UnavailableError):
        await backend.start(order)
    assert await backend.has_arrived(order)
    assert not (await backend.poll(order, "")).done
    vertex.finish()
    assert await backend.has_arrived(order)
    assert await backend.poll(order, "") == DONE


async def test_a_lost_request_has_not_arrived(vertex, backend, order):
    vertex.lose_request()
    with pytest.raises(errors.UnavailableError):
        await backend.start(order)
    assert not await backend.has_arrived(order)


async def test_a_failure_shows_though_vertex_has_forgotten_the_operation(vertex, backend, order):
    handle = await backend.start(order)
    vertex.forget_operations()
    assert not (await backend.poll(order, handle)).done
    vertex.fail()
    progress = await backend.poll(order, handle)
    assert progress.done
    assert progress.error is not None


async def test_progress_is_in_vertexs_words(vertex, backend):
    vertex.hold = True
    order = await plan_create(backend, {})
    handle = await backend.start(order)
    vertex.report("Starting the head")
    assert await backend.poll(order, handle) == OperationProgress("Starting the head")
    vertex.fail(message="a bad image")
    cluster = await backend.get(REF)
    assert (cluster.state, cluster.detail) == (State.ERROR, "a bad image")


async def test_a_create_has_failed_if_the_cluster_is_gone(vertex, backend):
    order = await plan_create(backend, {})
    handle = await backend.start(order)
    vertex.remove("demo")
    assert isinstance((await backend.poll(order, handle)).error, errors.NotFoundError)


async def test_a_deletion_is_not_done_while_the_cluster_can_be_read(vertex, backend):
    await create(backend, {})
    order, resource = ClusterChange(OperationKind.DELETE, REF), vertex.resource("demo")
    handle = await backend.start(order)
    vertex.store({**resource, "state": "STOPPING"})
    assert not (await backend.poll(order, handle)).done
    vertex.remove("demo")
    assert await backend.poll(order, handle) == DONE


async def test_another_cluster_of_that_name_is_not_taken_for_ours(backend):
    await create(backend, workers(T4))
    order = await plan_create(backend, {})
    assert not await backend.has_arrived(order)
    with pytest.raises(errors.AlreadyExistsError):
        await backend.start(order)


async def test_a_quota_is_named(vertex, backend):
    vertex.quota_nodes = 1
    with pytest.raises(errors.LimitExceededError, match=QUOTA):
        await create(backend, {})
