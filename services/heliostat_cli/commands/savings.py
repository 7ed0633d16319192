"""`heliostat savings`."""

from heliostat_cli.options import Output, OutputOption, gathered
from heliostat_cli.query_options import EndedOption, QueryOptions


@gathered
def savings(
    client: QueryOptions, ended: EndedOption = False, output: OutputOption = Output.TEXT
) -> None:
    """List what to change to lower the bill, largest first. It changes nothing itself.

    \b
    Examples:
      heliostat savings
      heliostat savings --output json | jq .per_month
      heliostat savings --hub hub.example.com:7464 --namespace vision
    """
    from heliostat_cli import queries
    from heliostat_cli.commands.hub_status import print_savings
    from heliostat_cli.hub_choice import chosen_hub
    from heliostat_cli.render import reports
    from heliostat_cli.render.savings import savings_view

    if hub := chosen_hub(client, "--ended" * ended):
        print_savings(hub, output, with_ended=ended)
        return
    answer = queries.ask(client, "the autoscaler service", queries.savings)
    reports.report(answer, output, savings_view)
