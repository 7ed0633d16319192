"""A small manifest, and `heliostat check` run in this process."""

import json

from typer.testing import CliRunner

from heliostat_cli.main import app

MANIFEST = r"""apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: demo
  namespace: team
spec:
  rayVersion: 2.60.0
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 120
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers:
        - name: ray
          resources: {limits: {cpu: 2, memory: 4Gi}}
  workerGroupSpecs:
  - groupName: small
    minReplicas: 1
    maxReplicas: 4
    labels: {zone: east}
    rayStartParams:
      resources: '"{\"slot\": 2}"'
    template:
      spec:
        containers:
        - name: ray
          resources:
            limits: {cpu: 1500m, memory: 1G}
  - groupName: gpu
    maxReplicas: 2
    idleTimeoutSeconds: 5
    priority: 3
    resources: {"accelerator_type:T4": "1"}
    template:
      spec:
        containers:
        - name: ray
          resources:
            limits: {nvidia.com/gpu: 1, memory: 8Gi}
            requests: {cpu: "4"}
"""


def edited(*pairs):
    """`MANIFEST` with each old text, which it must hold once, replaced by the new."""
    text = MANIFEST
    for old, new in pairs:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


def check(*args):
    """The exit status and the JSON."""
    arguments = ["check", *map(str, args), "--output", "json"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)
