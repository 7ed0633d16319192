"""What the cluster commands do. Progress and warnings go to standard error."""

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Callable, Iterable

import typer
from rich.console import Console

from heliostat.api.clusters.v1 import clusters_pb2 as pb
from heliostat.client.clusters import AsyncClusterClient
from heliostat.errors import InvalidInputError, NotFoundError, RefusedError
from heliostat_cli import reports
from heliostat_cli.cluster import views
from heliostat_cli.cluster.connection import connect
from heliostat_cli.cluster.options import Change, Where
from heliostat_cli.options import Output
from heliostat_cli.text import plain
from heliostat_cli.times import seconds_given

INTERRUPTED = 130
OTHERS_POLL_S = 2.0


def submit(change: Change, cluster: pb.Cluster, *, dry_run: bool, update: bool = False) -> None:
    timeout_s = seconds_given(change.timeout, "--timeout")

    async def act(client: AsyncClusterClient) -> None:
        if cluster.etag and cluster.HasField("process"):
            _keep_only_edits(cluster.process, (await client.get(cluster.ref)).process)
        if dry_run:
            request, warnings = await client.dry_run(cluster, update=update)
            _warn([*warnings, *views.version_warnings(cluster)])
            reports.print_json(request)
            return
        send = client.update if update else client.create
        operation = await send(cluster, request_id=change.request_id, timeout_s=timeout_s)
        _warn(operation.warnings)
        _say_if_over(operation)
        if not change.wait:
            _report_operation(change, operation)
            return
        operation = await _follow(change, client, operation)
        _report_cluster(change, await client.get(operation.ref), operation.warnings)

    _run(change, act)


def get(where: Where, ref: pb.ClusterRef, *, wait: bool, env: bool) -> None:
    async def act(client: AsyncClusterClient) -> None:
        if wait and (deletion := await _pick_up(where, client, ref)):
            _report_operation(where, deletion)
            return
        cluster = await client.get(ref)
        if wait and cluster.reconciling:
            _say(f"{ref.name} is {views.state_of(cluster)}, and no operation here says until when")
        while wait and cluster.reconciling:
            await asyncio.sleep(OTHERS_POLL_S)
            cluster = await client.get(ref)
        if not env:
            _report_cluster(where, cluster)
        elif cluster.environment:
            print(views.exports(cluster))
        else:
            raise RefusedError(f"{ref.name} has no variables; only a running local cluster has")
        if wait and cluster.state == pb.CLUSTER_STATE_ERROR:
            raise RefusedError(f"{ref.name} has failed: {cluster.detail}")

    if env and where.output is Output.JSON:
        raise InvalidInputError("give --env or --output json, not both")
    _run(where, act)


def list_all(where: Where, scope: pb.ClusterRef) -> None:
    async def act(client: AsyncClusterClient) -> None:
        found = await client.list(scope.provider, project=scope.project, location=scope.location)
        if where.output is Output.JSON:
            reports.print_json({"clusters": [reports.as_data(each) for each in found]})
        else:
            reports.console().print(views.list_view(scope, found))

    _run(where, act)


def delete(change: Change, ref: pb.ClusterRef, *, is_sure: bool) -> None:
    timeout_s = seconds_given(change.timeout, "--timeout")
    found: list[pb.Cluster] = []

    async def look(client: AsyncClusterClient) -> None:
        # The deletion says so too, unless it repeats one that has been carried out.
        with contextlib.suppress(NotFoundError):
            found.append(await client.get(ref))

    async def act(client: AsyncClusterClient) -> None:
        operation = await client.delete(ref, request_id=change.request_id, timeout_s=timeout_s)
        _say_if_over(operation)
        if change.wait:
            operation = await _follow(change, client, operation)
        _report_operation(change, operation)

    if not is_sure and sys.stdin is not None and sys.stdin.isatty():
        _run(change, look)
        if found and not _agrees(views.question(found[0])):
            raise RefusedError("nothing is deleted")
    _run(change, act)


async def _pick_up(
    where: Where, client: AsyncClusterClient, ref: pb.ClusterRef
) -> pb.Operation | None:
    """End as the latest operation did, even if that was a while ago. Returns it if it deleted."""
    try:
        latest = await client.operation(ref)
    except NotFoundError:
        return None
    if latest.done:
        with contextlib.suppress(NotFoundError):
            made_ns = (await client.get(ref)).create_time.ToNanoseconds()
            is_later = made_ns > latest.start_time.ToNanoseconds()
            is_another = is_later and latest.kind != pb.OPERATION_KIND_CREATE
            # Past its deadline, only the cluster itself can say how it went.
            if is_another or latest.error.code in ("", "DEADLINE_EXCEEDED"):
                return None
    latest = await _follow(where, client, latest)
    return latest if latest.kind == pb.OPERATION_KIND_DELETE else None


def _keep_only_edits(edited: pb.ProcessCluster, current: pb.ProcessCluster) -> None:
    """`get` prints the limits twice, and the copy that was not edited must not win."""
    if edited.max_workers == current.max_workers:
        edited.ClearField("max_workers")
    for name in edited.limits.keys() & current.limits.keys():
        for field in ("min_workers", "max_workers"):
            if getattr(edited.limits[name], field) == getattr(current.limits[name], field):
                edited.limits[name].ClearField(field)
        if not edited.limits[name].ListFields():
            del edited.limits[name]


def _agrees(question: str) -> bool:
    print(f"{plain(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _run(where: Where, act: Callable[[AsyncClusterClient], Awaitable[None]]) -> None:
    async def connected() -> None:
        async with connect(where) as client:
            await act(client)

    try:
        asyncio.run(connected())
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None


async def _follow(where: Where, client: AsyncClusterClient, begun: pb.Operation) -> pb.Operation:
    doing, terminal = views.doing(begun), Console(stderr=True)
    try:
        if not terminal.is_terminal:
            if not begun.done:
                _say(doing)
            return await client.wait(begun, on_progress=lambda words: _say(f"{doing}: {words}"))
        with terminal.status(reports.line(doing)) as status:
            return await client.wait(
                begun, on_progress=lambda words: status.update(reports.line(f"{doing}: {words}"))
            )
    except asyncio.CancelledError:
        _say(views.how_to_follow(where, begun))
        raise


def _report_cluster(where: Where, cluster: pb.Cluster, said: Iterable[str] = ()) -> None:
    warnings = [*cluster.warnings, *views.version_warnings(cluster)]
    _warn(each for each in warnings if each not in said)
    reports.report(cluster, where.output, lambda each: views.cluster_view(where, each))


def _report_operation(where: Where, operation: pb.Operation) -> None:
    reports.report(operation, where.output, lambda each: views.operation_view(where, each))


def _say_if_over(operation: pb.Operation) -> None:
    if operation.done:
        began = operation.start_time.ToDatetime().strftime("%Y-%m-%d %H:%M:%S UTC")
        _say(f"Nothing is sent: {operation.progress or 'it is done'} (the request of {began})")


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        _say(f"warning: {warning}")


def _say(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)
