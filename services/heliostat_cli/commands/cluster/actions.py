"""What the cluster commands do. Progress and warnings go to standard error."""

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeVar

import typer
from rich.console import Console

from heliostat.api.clusters.v1 import clusters_pb2 as pb
from heliostat.client.clusters import AsyncClusterClient
from heliostat.errors import InvalidInputError, NotFoundError, RefusedError, StaleError
from heliostat.words.text import plain
from heliostat.words.times import seconds_given
from heliostat_cli.commands.cluster import views
from heliostat_cli.commands.cluster.connection import connect
from heliostat_cli.commands.cluster.options import ChangeOptions, Where
from heliostat_cli.commands.cluster.reductions import question_about
from heliostat_cli.options import Output
from heliostat_cli.render import reports

T = TypeVar("T")

INTERRUPTED = 130
OTHERS_POLL_S = 2.0
# A request with this etag can join an earlier operation, but cannot begin one.
MATCHES_NO_CLUSTER = "unconfirmed"


def create(change: ChangeOptions, cluster: pb.Cluster, *, dry_run: bool) -> None:
    timeout_s = seconds_given(change.timeout, "--timeout")

    async def act(client: AsyncClusterClient) -> None:
        if dry_run:
            _report_dry_run(cluster, *await client.dry_run(cluster))
        else:
            begun = await client.create(cluster, request_id=change.request_id, timeout_s=timeout_s)
            await _report_change(change, client, begun)

    _run(change, act)


def update(change: ChangeOptions, cluster: pb.Cluster, *, dry_run: bool, is_sure: bool) -> None:
    timeout_s = seconds_given(change.timeout, "--timeout")

    async def keep_only_edits(client: AsyncClusterClient) -> None:
        _keep_only_edits(cluster.process, (await client.get(cluster.ref)).process)

    async def look(client: AsyncClusterClient) -> tuple[str | None, str]:
        current = await client.get(cluster.ref)
        cluster.etag = cluster.etag or current.etag
        request, _ = await client.dry_run(cluster, update=True)
        return question_about(current, request), cluster.etag

    async def act(client: AsyncClusterClient) -> None:
        if dry_run:
            _report_dry_run(cluster, *await client.dry_run(cluster, update=True))
            return
        with _explaining_stale_etag(cluster.ref, is_ours=not has_own_etag):
            begun = await client.update(cluster, request_id=change.request_id, timeout_s=timeout_s)
        await _report_change(change, client, begun)

    has_own_etag = bool(cluster.etag)
    if has_own_etag and cluster.HasField("process"):
        _run(change, keep_only_edits)
    if not (is_sure or dry_run):
        cluster.etag = _confirm(change, look, "nothing is changed") or cluster.etag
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


def delete(change: ChangeOptions, ref: pb.ClusterRef, *, is_sure: bool) -> None:
    timeout_s = seconds_given(change.timeout, "--timeout")

    async def look(client: AsyncClusterClient) -> tuple[str, str]:
        current = await client.get(ref)
        return plain(views.question(current)), current.etag

    async def act(client: AsyncClusterClient) -> None:
        with _explaining_stale_etag(ref, is_ours=True):
            operation = await client.delete(
                ref, etag=etag, request_id=change.request_id, timeout_s=timeout_s
            )
        _say_if_over(operation)
        if change.wait:
            operation = await _follow(change, client, operation)
        _report_operation(change, operation)

    etag = "" if is_sure else _confirm(change, look, "nothing is deleted")
    _run(change, act)


def _confirm(
    where: Where,
    look: Callable[[AsyncClusterClient], Awaitable[tuple[str | None, str]]],
    refusal: str,
) -> str:
    """Ask on a terminal, and return the etag that the answer holds for. Empty with no terminal.

    `look` returns the question, if there is one to ask, and the etag of the cluster that it read.
    """
    if sys.stdin is None or not sys.stdin.isatty():
        return ""
    try:
        question, etag = _run(where, look)
    except (InvalidInputError, NotFoundError, RefusedError, StaleError):
        # The real request gets the same error, unless it repeats an earlier one and joins that.
        return MATCHES_NO_CLUSTER
    if question is not None:
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise RefusedError(refusal)
    return etag


@contextlib.contextmanager
def _explaining_stale_etag(ref: pb.ClusterRef, *, is_ours: bool) -> Iterator[None]:
    """The service's message speaks of an etag, which a user who gave none has never seen."""
    try:
        yield
    except StaleError as error:
        if not is_ours or "etag" not in str(error):
            raise
        raise StaleError(
            f"{ref.name} has changed since this command read it, so the request is not carried "
            "out; run the command again"
        ) from None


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


def _run(where: Where, act: Callable[[AsyncClusterClient], Awaitable[T]]) -> T:
    async def connected() -> T:
        async with connect(where) as client:
            return await act(client)

    try:
        return asyncio.run(connected())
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


def _report_dry_run(cluster: pb.Cluster, request: dict[str, Any], warnings: list[str]) -> None:
    _warn([*warnings, *views.version_warnings(cluster)])
    reports.print_json(request)


async def _report_change(
    change: ChangeOptions, client: AsyncClusterClient, begun: pb.Operation
) -> None:
    _warn(begun.warnings)
    _say_if_over(begun)
    if change.wait:
        operation = await _follow(change, client, begun)
        _report_cluster(change, await client.get(operation.ref), operation.warnings)
    else:
        _report_operation(change, begun)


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
