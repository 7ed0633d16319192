"""`heliostat pause` and `heliostat resume`."""

from typing import Annotated

import typer

from heliostat.errors import RefusedError
from heliostat.model.reason import Code
from heliostat.words.times import seconds_given
from heliostat_cli.options import Output, OutputOption, gathered
from heliostat_cli.query_options import OwnClusterOptions


@gathered
def pause(
    client: OwnClusterOptions,
    length: Annotated[
        str | None,
        typer.Option(
            "--for", metavar="DURATION", help="Such as 90s, 30m or 2h. By default, until `resume`."
        ),
    ] = None,
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="Shown in the status and kept in the history.")
    ] = "",
    output: OutputOption = Output.TEXT,
) -> None:
    """Stop launching, draining and deleting. The pause outlasts a restart.

    \b
    Example:
      heliostat pause --for 2h --reason "upgrading the GPU driver"
    """
    from heliostat_cli import queries
    from heliostat_cli.render import reports
    from heliostat_cli.render.write_status import pause_view

    length_s = (
        None
        if length is None
        else seconds_given(length, "--for", "; `heliostat resume` ends a pause")
    )
    answer = queries.ask(
        client, "the autoscaler service", lambda peer: queries.pause(peer, length_s, reason)
    )
    reports.report(answer, output, pause_view)
    if answer.standing.exclusion.code == Code.OTHER_WRITER:
        raise RefusedError("this does not pause the other autoscaler, which goes on scaling")


@gathered
def resume(client: OwnClusterOptions, output: OutputOption = Output.TEXT) -> None:
    """End a pause. Whatever is then needed is decided anew.

    \b
    Example:
      heliostat resume
    """
    from heliostat_cli import queries
    from heliostat_cli.render import reports
    from heliostat_cli.render.write_status import resume_view

    answer = queries.ask(client, "the autoscaler service", queries.resume)
    reports.report(answer, output, resume_view)
