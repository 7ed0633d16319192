"""Ray's own KubeRay provider, which lists its instances once for each line on standard input.

It answers each line with the number of instances. Nothing else of Ray's autoscaler runs.
"""

import os
import sys
from pathlib import Path

from ray.autoscaler._private.kuberay import node_provider
from ray.autoscaler.v2.instance_manager.cloud_providers.kuberay import cloud_provider


def main() -> None:
    name, namespace = sys.argv[1:]
    account = Path(os.environ["HELIOSTAT_SERVICE_ACCOUNT_DIR"])
    node_provider.IN_CLUSTER_TOKEN_PATH = str(account / "token")
    node_provider.IN_CLUSTER_CA_CERT_PATH = str(account / "ca.crt")
    # It needs the GCS only for in-place resizing and idle termination, which are off.
    provider = cloud_provider.KubeRayProvider(name, {"namespace": namespace}, gcs_client=None)
    for _ in sys.stdin:
        print(len(provider.get_non_terminated()), flush=True)


if __name__ == "__main__":
    main()
