"""Calls as any program on the machine could make them."""

import urllib.error
import urllib.request

import grpc

HEALTH = "/grpc.health.v1.Health/Check"
OWN_CONNECTION = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


def code_of_call(address, path, request=b"", token=None):
    """The name of the status. On the wire, a single reply is a stream of one."""
    headers = [("authorization", f"Bearer {token}")] if token else []
    with grpc.insecure_channel(address, OWN_CONNECTION) as channel:
        call = channel.unary_stream(path)(request, timeout=30, metadata=headers)
        try:
            list(call)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def scrape(port, token=None, header="Authorization"):
    """The HTTP status and the body, or None while nothing listens."""
    headers = {header: f"Bearer {token}"} if token else {}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/metrics", headers=headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read().decode()
    except OSError:
        return None
