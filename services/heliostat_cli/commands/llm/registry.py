"""Runs `heliostat llm list`, `record` and `remove`."""

from pathlib import Path
from typing import Any

from heliostat.api.telemetry.v1 import models_pb2
from heliostat.api.telemetry.v1.models_pb2_grpc import ModelRegistryServiceStub
from heliostat.errors import InvalidInputError, NotFoundError
from heliostat.model.reason import counted
from heliostat.rpc.channel import Peer
from heliostat.rpc.paging import MAX_PAGE_SIZE
from heliostat_cli import queries
from heliostat_cli.commands.llm.report import (
    load_models,
    refuse_if_empty,
)
from heliostat_cli.commands.llm.views import report_view
from heliostat_cli.options import ClientOptions, Output
from heliostat_cli.render import reports
from heliostat_llm.lookups import LocalFiles
from heliostat_llm.messages import read_model, write_model
from heliostat_llm.summary import record_data, totals_data

_SERVICE = "the telemetry service"


def print_models(client: ClientOptions, output: Output) -> None:
    data = queries.ask(client, _SERVICE, _listing)
    if output is Output.JSON:
        reports.print_json(data)
    else:
        reports.console(is_wide=True).print(report_view(data))


def record_file(
    client: ClientOptions, file: Path, files: LocalFiles, name: str | None, output: Output
) -> None:
    read = load_models(file, files, name)
    models, warnings = read.deployments, [*read.warnings, *files.warnings]
    refuse_if_empty(file, read)
    lora_ids = [each.model_id for each in models if each.uses_lora]
    if strays := sorted(files.strays([each.model_id for each in models], lora_ids)):
        raise InvalidInputError("; ".join(strays))
    models += [each for found in read.applications for each in found.own]
    models += [
        each for found in read.applications for each in found.companions if each.accelerators
    ]
    try:
        request = models_pb2.RecordModelsRequest(
            models=map(write_model, models),
            whole_applications=[each.name for each in read.applications if each.complete],
            listed_applications=[each.name for each in read.applications],
        )
    except UnicodeError:
        raise InvalidInputError(f"{file} has a name that is not valid Unicode") from None

    async def record(peer: Peer) -> int:
        method = ModelRegistryServiceStub(peer.channel).RecordModels
        return (await peer.call_idempotent(method, request)).added

    added = queries.ask(client, _SERVICE, record)
    data = {"recorded": len(models), "added": added, "warnings": warnings}
    summary = f"Recorded {counted(len(models), 'deployment')}, {added:,} of them new."
    _print(data, output, summary, *(f"Warning: {each}" for each in warnings))


def remove_models(
    client: ClientOptions, application: str, deployment: str | None, output: Output
) -> None:
    try:
        request = models_pb2.RemoveModelsRequest(application=application, deployment=deployment)
    except UnicodeError:
        raise InvalidInputError("a name must be UTF-8") from None

    async def remove(peer: Peer) -> int:
        # Once, since a repeat would find nothing.
        method = ModelRegistryServiceStub(peer.channel).RemoveModels
        return (await peer.call(method, request)).removed

    if not (removed := queries.ask(client, _SERVICE, remove)):
        what = "model" if deployment is None else f"deployment {deployment!r}"
        raise NotFoundError(f"the registry has no {what} of application {application!r}")
    _print({"removed": removed}, output, f"Removed {counted(removed, 'deployment')}.")


async def _listing(peer: Peer) -> dict[str, Any]:
    """In the form of `llm report`."""
    stub = ModelRegistryServiceStub(peer.channel)
    request = models_pb2.ListModelsRequest(page_size=MAX_PAGE_SIZE)
    records: list[models_pb2.ModelRecord] = []
    while True:
        page = await peer.call_idempotent(stub.ListModels, request)
        records += page.records
        if not page.next_page_token:
            break
        request.page_token = page.next_page_token
    usage = await peer.call_idempotent(stub.GetUsageTags, models_pb2.GetUsageTagsRequest())
    deployments = [read_model(each.model) for each in records]
    models: list[dict[str, Any]] = []
    others: list[dict[str, Any]] = []
    for each, record in zip(deployments, records, strict=True):
        (models if each.is_llm else others).append(record_data(each, record))
    return {
        "tags": dict(sorted(usage.tags.items())),
        "models": models,
        "other_deployments": others,
        **totals_data(deployments, usage.applications_of_unknown_need),
        "warnings": list(usage.problems),
    }


def _print(data: object, output: Output, *sentences: str) -> None:
    if output is Output.JSON:
        reports.print_json(data)
    else:
        reports.console().print(*map(reports.line, sentences), sep="\n")
