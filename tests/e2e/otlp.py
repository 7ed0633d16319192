"""An OTLP receiver that keeps the spans that it is sent."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self, port):
        self.endpoint = f"http://127.0.0.1:{port}"
        self._spans = []

    def Export(self, request, context):
        for batch in request.resource_spans:
            attributes = {each.key: each.value.string_value for each in batch.resource.attributes}
            for scope in batch.scope_spans:
                self._spans += [(attributes["service.name"], span) for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def lineages(self, traceparent):
        """For each span of that trace, the `(service, name)` of the spans from the root to it."""
        trace_id = bytes.fromhex(traceparent.split("-")[1])
        spans = {span.span_id: (by, span) for by, span in self._spans if span.trace_id == trace_id}

        def lineage(span_id):
            if span_id not in spans:
                return ()
            service, span = spans[span_id]
            return (*lineage(span.parent_span_id), (service, span.name.rpartition("/")[2]))

        return set(map(lineage, spans))


@contextlib.contextmanager
def receiving():
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool)
        receiver = Receiver(server.add_insecure_port("127.0.0.1:0"))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
        server.start()
        try:
            yield receiver
        finally:
            server.stop(None).wait()
