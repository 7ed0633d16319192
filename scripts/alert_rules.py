"""The copies of `deploy/monitoring/alerts.yaml` for the Prometheus operator and the Helm chart."""

import textwrap
from pathlib import Path

_NOTICE = "# Generated from deploy/monitoring/alerts.yaml by `make generate`.\n"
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
    rules = (deploy / "monitoring" / "alerts.yaml").read_text()
    resource = _RESOURCE + textwrap.indent(rules, "  ")
    return {
        deploy / "kuberay" / "prometheus-rule.yaml": _NOTICE + resource,
        # A chart can read only the files in its own folder.
        deploy / "helm" / "heliostat" / "files" / "alerts.yaml": _NOTICE + rules,
    }
