"""Tells Heliostat's model registry about an LLM deployment, from the code that serves it.

This module is public. Each function returns whether the registry confirmed the call, within
`timeout_s`. None raises, whatever it is given: a failure is a warning on this module's logger.

    record_model("chat", "LLMServer:llama", architecture="LlamaForCausalLM", replicas=2)

The address, token and TLS files come from the variables that the command line reads.
"""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec

import grpc
import tenacity

from heliostat.api.telemetry.v1 import models_pb2, models_pb2_grpc
from heliostat.client.environment import security_of, target_of
from heliostat.errors import InvalidInputError
from heliostat.rpc.auth import Security

__all__ = ["record_model", "record_model_async", "remove_model", "remove_model_async"]

_P = ParamSpec("_P")
_log = logging.getLogger(__name__)

_MAX_TIMEOUT_S = 600
_ATTEMPT_TIMEOUT_S = 5.0
_PASSING = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)
# With a pool of its own, a new channel connects at once and not after gRPC's own back-off.
_OPTIONS = (("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1))


def _never_raising(call: Callable[_P, None]) -> Callable[_P, bool]:
    @functools.wraps(call)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> bool:
        try:
            call(*args, **kwargs)
        except Exception as error:
            _warn(error)
            return False
        return True

    return guarded


def _awaitable(call: Callable[_P, bool]) -> Callable[_P, Awaitable[bool]]:
    async def in_a_thread(*args: _P.args, **kwargs: _P.kwargs) -> bool:
        # Not the loop's own pool, where retries would hold up the caller's work and each other.
        thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="heliostat")
        try:
            return await asyncio.wrap_future(thread.submit(lambda: call(*args, **kwargs)))
        except Exception as error:
            _warn(error)
            return False
        finally:
            thread.shutdown(wait=False)

    in_a_thread.__doc__ = call.__doc__
    return in_a_thread


@_never_raising
def record_model(
    application: str,
    deployment: str,
    *,
    model_id: str | None = None,
    architecture: str | None = None,
    replicas: int | None = None,
    min_replicas: int | None = None,
    max_replicas: int | None = None,
    initial_replicas: int | None = None,
    json_mode: bool | None = None,
    uses_lora: bool | None = None,
    lora_adapters: int | None = None,
    tensor_parallel: int | None = None,
    pipeline_parallel: int | None = None,
    gpu_type: str | None = None,
    gpus_per_replica: float | None = None,
    address: str | None = None,
    token: str | None = None,
    timeout_s: float = 10.0,
) -> None:
    """Record a deployment, with `replicas` or with bounds. What is None keeps its earlier value.

    Each member of a gang counts as a replica. If no count was ever given, there is one.
    """
    bounds = None
    if any(each is not None for each in (min_replicas, max_replicas, initial_replicas)):
        if replicas is not None or min_replicas is None or max_replicas is None:
            raise InvalidInputError("give either replicas, or both min_replicas and max_replicas")
        bounds = models_pb2.ReplicaBounds(
            min_replicas=min_replicas, max_replicas=max_replicas, initial_replicas=initial_replicas
        )
    model = models_pb2.Model(
        application=application,
        deployment=deployment,
        model_id=model_id or "",
        architecture=architecture or "",
        autoscaling=bounds,
        json_mode=json_mode,
        uses_lora=uses_lora,
        lora_adapters=lora_adapters,
        tensor_parallel=tensor_parallel,
        pipeline_parallel=pipeline_parallel,
        gpu_type=gpu_type or "",
        gpus_per_replica=gpus_per_replica,
    )
    if replicas is not None:
        model.fixed_replicas = replicas
    _send("RecordModels", models_pb2.RecordModelsRequest(models=[model]), address, token, timeout_s)


@_never_raising
def remove_model(
    application: str,
    deployment: str,
    *,
    address: str | None = None,
    token: str | None = None,
    timeout_s: float = 10.0,
) -> None:
    """Remove a deployment's record. It is no failure if there is none."""
    # Left unset, the name would stand for all of the application's deployments.
    request = models_pb2.RemoveModelsRequest(application=application, deployment=deployment or "")
    _send("RemoveModels", request, address, token, timeout_s)


record_model_async = _awaitable(record_model)
remove_model_async = _awaitable(remove_model)


def _send(
    method: str, request: object, address: str | None, token: str | None, timeout_s: float
) -> None:
    if not 0 < timeout_s <= _MAX_TIMEOUT_S:
        raise InvalidInputError(f"timeout_s must be above 0 and at most {_MAX_TIMEOUT_S}")
    deadline_s = time.monotonic() + timeout_s
    target, security = target_of(address), security_of(token)
    for attempt in tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, grpc.RpcError) and error.code() in _PASSING
        ),
        wait=tenacity.wait_random_exponential(multiplier=0.1, max=2),
        stop=tenacity.stop_before_delay(timeout_s),
        reraise=True,
    ):
        with attempt, _channel(target, security) as channel:
            call = getattr(models_pb2_grpc.ModelRegistryServiceStub(channel), method)
            left_s = min(deadline_s - time.monotonic(), _ATTEMPT_TIMEOUT_S)
            authorization = security.authorization(target)
            headers = (("authorization", authorization),) if authorization else ()
            call(request, timeout=left_s, metadata=headers)


def _channel(target: str, security: Security) -> grpc.Channel:
    if security.tls is None:
        return grpc.insecure_channel(target, _OPTIONS)
    return grpc.secure_channel(target, security.tls.channel_credentials(), _OPTIONS)


def _warn(error: Exception) -> None:
    # Even the error's text and the log's handlers may be the caller's own code.
    with contextlib.suppress(Exception):
        cause = error.details() if isinstance(error, grpc.RpcError) else str(error)
        _log.warning("Heliostat's model registry was not updated: %s", cause)
