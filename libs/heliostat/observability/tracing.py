"""OpenTelemetry traces that follow one decision across the services.

Only a decision starts a trace; polls and rounds that do nothing would drown them. Its context
travels as a W3C `traceparent`, in call headers and in the records of the instances that it touches.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from heliostat.errors import InvalidInputError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

Attributes = Mapping[str, str | int | float]

_tracer = trace.get_tracer("heliostat")
_propagator = TraceContextTextMapPropagator()


def current_traceparent() -> str:
    carrier: dict[str, str] = {}
    _propagator.inject(carrier)
    return carrier.get("traceparent", "")


@contextlib.contextmanager
def started(name: str, start_time_s: float, attributes: Attributes) -> Iterator[None]:
    """Begin a trace for something that began at `start_time_s`."""
    with _tracer.start_as_current_span(
        name, Context(), attributes=attributes, start_time=round(start_time_s * 1e9)
    ):
        yield


def record(name: str, start_time_s: float, end_time_s: float) -> None:
    """Add a finished step to the current trace."""
    _tracer.start_span(name, start_time=round(start_time_s * 1e9)).end(round(end_time_s * 1e9))


@contextlib.contextmanager
def continued(
    name: str,
    traceparent: str,
    attributes: Attributes | None = None,
    *,
    also: Sequence[str] = (),
    serving: bool = False,
) -> Iterator[None]:
    """Add a step to a trace, linked to the traces in `also`. With no trace, do nothing."""
    if not traceparent:
        yield
        return
    links = [trace.Link(trace.get_current_span(_parse(other)).get_span_context()) for other in also]
    kind = trace.SpanKind.SERVER if serving else trace.SpanKind.INTERNAL
    with _tracer.start_as_current_span(name, _parse(traceparent), kind, attributes, links):
        yield


@contextlib.contextmanager
def exporting(service_name: str) -> Iterator[None]:
    """Export traces as the standard `OTEL_*` variables say. With none set, nothing is sent."""
    exporters = _exporters()
    if not exporters:
        yield
        return
    from opentelemetry.sdk.resources import SERVICE_NAME, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        resource = resource.merge(Resource({SERVICE_NAME: service_name}))
    provider = TracerProvider(resource=resource)
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()


def _parse(traceparent: str) -> Context:
    return _propagator.extract({"traceparent": traceparent})


def _otlp_setting(name: str) -> str:
    specific = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
    return specific or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def _exporters() -> list["SpanExporter"]:
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return []
    chosen = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp_setting("ENDPOINT") else "")
    names = {name.strip().lower() for name in chosen.split(",")} - {"", "none"}
    return [_exporter(name) for name in sorted(names)]


def _exporter(name: str) -> "SpanExporter":
    # Imported here because they take time and memory that most runs do not need to spend.
    if name == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter()
    if name != "otlp":
        raise InvalidInputError(f"OTEL_TRACES_EXPORTER names {name!r}; use otlp, console or none")
    protocol = _otlp_setting("PROTOCOL") or "grpc"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    raise InvalidInputError(
        f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}; use grpc or http/protobuf"
    )
