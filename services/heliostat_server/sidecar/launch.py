"""The supervisor's child: work out the flags of `heliostat run`, then become it.

Whatever can fail for a while happens here, so that the supervisor's restarts are the retries.
"""

import asyncio
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cryptography import x509

from heliostat.errors import HeliostatError, InvalidInputError
from heliostat.kubernetes.client import RayCluster, connect, translated
from heliostat.rpc.address import Address
from heliostat_server.sidecar import arguments, pod

DEFAULT_GCS_PORT = 6379
# The rest of the container's memory is for the supervisor, the kernel and `kubectl exec`.
MEMORY_SHARE = 0.85


def gcs_port(raycluster: Mapping[str, Any]) -> int:
    head = raycluster.get("spec", {}).get("headGroupSpec", {})
    text = str((head.get("rayStartParams") or {}).get("port", DEFAULT_GCS_PORT))
    # The operator puts the value on a shell's command line, where quotes fall away.
    digits = text.strip().strip("'\"")
    if not (digits.isascii() and digits.isdigit() and 0 < int(digits) < 2**16):
        raise InvalidInputError(
            f"spec.headGroupSpec.rayStartParams.port is {text!r}, which is not a port; "
            "give the sidecar --gcs-address"
        )
    return int(digits)


def gcs_host(own_ip: str) -> str:
    """The GCS listens on every interface, but its certificate may name only the pod's address."""
    path = os.environ.get("RAY_TLS_SERVER_CERT")
    if os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true") or not path:
        return pod.LOOPBACK
    try:
        certificate = x509.load_pem_x509_certificate(Path(path).read_bytes())
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return own_ip
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"cannot use the certificate {path}: {error}") from error
    return pod.LOOPBACK if any(str(each.value) == pod.LOOPBACK for each in names) else own_ip


async def _read(given: arguments.Arguments) -> Mapping[str, Any]:
    with translated(f"read the RayCluster {given.namespace}/{given.name}"):
        async with connect() as client:
            return await client.get(RayCluster, given.name, namespace=given.namespace)


def _flags(given: arguments.Arguments) -> list[str]:
    own_ip = pod.own_ip()
    gcs = given.gcs_address or Address(gcs_host(own_ip), gcs_port(asyncio.run(_read(given))))
    state = os.environ.get("HELIOSTAT_STATE_DIR") or pod.state_folder(given.namespace, given.name)
    return [
        f"--raycluster={given.namespace}/{given.name}",
        f"--gcs-address={gcs}",
        f"--monitor-ip={own_ip}",
        f"--state-dir={state}",
    ]


if __name__ == "__main__":
    try:
        flags = _flags(arguments.parse(sys.argv[1:]))
    except (HeliostatError, OSError) as error:
        print(f"heliostat: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInputError) else 1)
    if limit_bytes := pod.memory_limit_bytes():
        os.environ[pod.WORKER_MEMORY_VARIABLE] = str(int(MEMORY_SHARE * limit_bytes))
    os.execv(sys.executable, [sys.executable, "-P", "-m", "heliostat_cli", "run", *flags])
