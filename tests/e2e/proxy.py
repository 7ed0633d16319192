"""A gRPC proxy that notes each call, and lets a test step in before or after one."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc


class Proxy(grpc.GenericRpcHandler):
    def __init__(self, channel):
        self.address = None
        self.methods = set()
        self.before, self.after = {}, {}
        """By method: a function to call once."""
        self._channel = channel

    def service(self, details):
        # On the wire, a single reply is a stream of one.
        return grpc.unary_stream_rpc_method_handler(
            lambda request, context: self._forward(details.method, request, context)
        )

    def _forward(self, path, request, context):
        name = path.rpartition("/")[2]
        self.methods.add(name)
        self.before.pop(name, lambda: None)()
        headers = [each for each in context.invocation_metadata() if each[0] != "user-agent"]
        replies = self._channel.unary_stream(path)(request, metadata=headers)
        context.add_callback(replies.cancel)
        try:
            yield from replies
        except grpc.RpcError as failure:
            context.abort(failure.code(), failure.details())
        self.after.pop(name, lambda: None)()


@contextlib.contextmanager
def proxy_to(address, host="127.0.0.1"):
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 200)]
    with grpc.insecure_channel(address, options) as channel:
        proxy = Proxy(channel)
        server = grpc.server(ThreadPoolExecutor(16), [proxy])
        proxy.address = f"{host}:{server.add_insecure_port(f'{host}:0')}"
        server.start()
        try:
            yield proxy
        finally:
            server.stop(None).wait()
