"""`heliostat savings`."""

from heliostat_cli.options import ClientOptions, Output, OutputOption, gathered


@gathered
def savings(client: ClientOptions, output: OutputOption = Output.TEXT) -> None:
    """List what to change to lower the bill, largest first. It changes nothing itself.

    \b
    Examples:
      heliostat savings
      heliostat savings --output json | jq .per_month
    """
    from heliostat_cli import queries
    from heliostat_cli.render import reports
    from heliostat_cli.render.savings import savings_view

    answer = queries.ask(client, "the autoscaler service", queries.savings)
    reports.report(answer, output, savings_view)
