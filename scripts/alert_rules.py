"""The copies of the rules in `deploy/monitoring` for the Prometheus operator and the Helm chart."""

import textwrap
from pathlib import Path

_NOTICE = "# Generated from deploy/monitoring/{} by `make generate`.\n"
_RESOURCE = """\
# The alerts, for the Prometheus operator. They cover every cluster that a Prometheus scrapes, so
# apply them once. Add the labels that your Prometheus selects, such as `release: prometheus`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: heliostat
  labels: {app.kubernetes.io/name: heliostat}
spec:
"""


def render(deploy: Path) -> dict[Path, str]:
    rules = {
        name: (deploy / "monitoring" / name).read_text()
        for name in ("alerts.yaml", "hub-alerts.yaml")
    }
    resource = (
        _NOTICE.format("alerts.yaml") + _RESOURCE + textwrap.indent(rules["alerts.yaml"], "  ")
    )
    # A chart can read only the files in its own folder.
    files = deploy / "helm" / "heliostat" / "files"
    return {deploy / "kuberay" / "prometheus-rule.yaml": resource} | {
        files / name: _NOTICE.format(name) + text for name, text in rules.items()
    }
