"""Asks the running Heliostat for a plan, since only it knows which nodes are on their way."""

import json
from pathlib import Path

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat_cli import queries
from heliostat_cli.commands.plan.report import print_plan, print_warnings
from heliostat_cli.options import ClientOptions, Output, read_argument


def plan_live(
    client: ClientOptions,
    config: Path | None,
    policy: Path | None,
    name: str | None,
    output: Output,
) -> None:
    request = autoscaler_pb2.WhatIfRequest()
    if config is not None:
        request.config = _config_text(config, name)
    if policy is not None:
        # The server takes no text for no policy, and an empty file stands for the default one.
        request.policy = read_argument(policy)[0] or "{}"
    answer = queries.ask(
        client, "the autoscaler service", lambda peer: queries.what_if(peer, request)
    )
    print_warnings(answer.warnings)
    print_plan(answer.plan, {}, answer.warnings, output)


def _config_text(path: Path, name: str | None) -> str:
    from heliostat.config.kuberay.manifest import choose_cluster, kubernetes_objects

    text, source = read_argument(path)
    if name is not None and (objects := kubernetes_objects(text, source)):
        return json.dumps(choose_cluster(objects, name).data, default=str)
    return text
