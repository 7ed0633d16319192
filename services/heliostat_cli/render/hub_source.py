"""The first line of every report that comes from a hub."""

from rich.text import Text

from heliostat_cli.render.reports import line


def source_line(address: str, namespace: str, cluster: str, matches: int = 1) -> Text:
    about = f" about the namespace {namespace}" if namespace else ""
    if cluster:
        name = f"{namespace}/{cluster}" if namespace else cluster
        about = (
            f" about {name}" if matches == 1 else f" about {matches:,} clusters that match {name}"
        )
    return line((f"From the hub at {address}{about}", "dim"))
