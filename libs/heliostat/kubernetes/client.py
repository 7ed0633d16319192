"""The connection to the API server, and its failures as our own errors."""

import contextlib
import os
import ssl
from collections.abc import Iterator
from pathlib import Path

import httpx2
import lightkube
import msgspec
import yaml
from lightkube.config.kubeconfig import KubeConfig
from lightkube.core.exceptions import ApiError, ConfigError
from lightkube.generic_resource import create_namespaced_resource

from heliostat.errors import (
    HeliostatError,
    InvalidInputError,
    NotFoundError,
    RefusedError,
    StaleError,
    TimedOutError,
    UnauthenticatedError,
    UnavailableError,
)
from heliostat.kubernetes import service_account

FIELD_MANAGER = "heliostat"
# A connection that is silent for this long is closed, and the next request makes a new one.
READ_TIMEOUT_S = 10.0
# An admission webhook that is down holds a write up for 10 s by default, and may then allow it.
WRITE_TIMEOUT_S = 15.0
# The server ends a healthy watch after `timeoutSeconds`. One that is this late has died.
WATCH_GRACE_S = 5.0

RayCluster = create_namespaced_resource("ray.io", "v1", "RayCluster", "rayclusters")

_ERRORS: dict[int, type[HeliostatError]] = {
    400: InvalidInputError,
    401: UnauthenticatedError,
    403: RefusedError,
    404: NotFoundError,
    409: StaleError,
    410: StaleError,
    422: InvalidInputError,
}


def connect() -> lightkube.AsyncClient:
    """With the pod's service account, or else with `KUBECONFIG` or `~/.kube/config`."""
    return _connect(prefers_file=False, context=None)


def connect_as_user(context: str | None) -> lightkube.AsyncClient:
    """In kubectl's order, so that a command run from a CI pod reaches the cluster that is meant."""
    return _connect(prefers_file=True, context=context)


async def get_path(client: lightkube.AsyncClient, path: str) -> bytes:
    """Reads what is no resource, such as `/openid/v1/jwks`. lightkube has no public way to."""
    return (await client._client._client.get(path)).raise_for_status().content


def _connect(*, prefers_file: bool, context: str | None) -> lightkube.AsyncClient:
    account, in_cluster = service_account.folder(), service_account.is_mounted()
    file = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)[0]
    if prefers_file and (
        context or os.environ.get("KUBECONFIG") or Path(file).expanduser().exists()
    ):
        in_cluster = False
    try:
        config = (
            KubeConfig.from_service_account(account) if in_cluster else KubeConfig.from_file(file)
        )
        client = lightkube.AsyncClient(
            config.get(context),
            timeout=httpx2.Timeout(READ_TIMEOUT_S),
            field_manager=FIELD_MANAGER,
            # A proxy that a pod has for the internet cannot reach the cluster's own address.
            trust_env=not in_cluster,
        )
    # lightkube does not check a kubeconfig's shape, so a wrong one fails in any of these ways.
    except (
        ConfigError,
        OSError,
        yaml.YAMLError,
        AssertionError,
        AttributeError,
        KeyError,
        TypeError,
        ValueError,
    ) as error:
        no_account = "" if prefers_file else "no service account is mounted, and "
        source = account if in_cluster else f"{no_account}{file}"
        raise InvalidInputError(
            f"no Kubernetes credentials: {source} cannot be used: {error}"
        ) from error
    # lightkube gives a watch no read timeout, and has no public way to set one.
    client._client._client.event_hooks["request"].append(_limit_silence)
    return client


async def _limit_silence(request: httpx2.Request) -> None:
    silence_s = READ_TIMEOUT_S if request.method == "GET" else WRITE_TIMEOUT_S
    if watch_s := request.url.params.get("timeoutSeconds"):
        silence_s = int(watch_s) + WATCH_GRACE_S
    request.extensions["timeout"] = httpx2.Timeout(READ_TIMEOUT_S, read=silence_s).as_dict()


@contextlib.contextmanager
def translated(what: str) -> Iterator[None]:
    """`what` completes "cannot ...", as in "list pods"."""
    try:
        yield
    except ApiError as error:
        kind = _ERRORS.get(error.status.code or 0, UnavailableError)
        raise kind(f"cannot {what}: {error.status.message}") from error
    except httpx2.HTTPStatusError as error:
        # That of a watch, whose body lightkube does not read.
        reply = error.response
        kind = _ERRORS.get(reply.status_code, UnavailableError)
        raise kind(f"cannot {what}: {reply.status_code} {reply.reason_phrase}") from error
    except httpx2.TimeoutException as error:
        raise TimedOutError(f"cannot {what}: the Kubernetes API did not answer in time") from error
    except (httpx2.HTTPError, ConfigError, ssl.SSLError, OSError, msgspec.DecodeError) as error:
        cause = str(error) or type(error).__name__
        raise UnavailableError(f"cannot {what}: the Kubernetes API is down: {cause}") from error
