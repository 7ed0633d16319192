"""Stands in for CoreDNS and kube-proxy, from the EndpointSlices that Kubernetes keeps."""

import asyncio
import contextlib
import random
import socket
import struct
import threading

POLL_S = 1
_SUFFIX = ".svc.cluster.local"
_A_RECORD, _NO_SUCH_NAME = 1, 3


class Services(asyncio.DatagramProtocol):
    def __init__(self, api, dns_ip):
        self._api, self._dns_ip = api, dns_ip
        self._done = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    async def _serve(self):
        loop = asyncio.get_running_loop()
        self._dns, _ = await loop.create_datagram_endpoint(lambda: self, (self._dns_ip, 53))
        proxies = {}
        while not self._done.is_set():
            wanted = {
                (service["spec"]["clusterIP"], port["port"]): (service, port.get("name", ""))
                for service in self._list("/api/v1/services")
                if service["spec"].get("selector") and service["spec"]["clusterIP"] != "None"
                for port in service["spec"]["ports"]
            }
            for address in proxies.keys() - wanted.keys():
                proxies.pop(address).close()
            for address in wanted.keys() - proxies.keys():
                proxies[address] = await asyncio.start_server(
                    self._proxy(*wanted[address]), *address
                )
            await asyncio.sleep(POLL_S)
        for server in (self._dns, *proxies.values()):
            server.close()

    def datagram_received(self, query, sender):
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode().lower())
            at += 1 + length
        (kind,) = struct.unpack_from("!H", query, at + 1)
        ips = self._resolve(".".join(labels))
        flags = 0x8580 | (0 if ips else _NO_SUCH_NAME)
        records = [
            struct.pack("!HHHIH", 0xC00C, _A_RECORD, 1, 1, 4) + socket.inet_aton(ip)
            for ip in (ips if kind == _A_RECORD else [])
        ]
        header = query[:2] + struct.pack("!5H", flags, 1, len(records), 0, 0)
        self._dns.sendto(header + query[12 : at + 5] + b"".join(records), sender)

    def _resolve(self, name):
        parts = name.removesuffix(_SUFFIX).split(".")
        if not name.endswith(_SUFFIX) or len(parts) != 2:
            return []
        path = f"/api/v1/namespaces/{parts[1]}/services?fieldSelector=metadata.name={parts[0]}"
        for service in self._list(path):
            if (ip := service["spec"]["clusterIP"]) != "None":
                return [ip]
            return [ip for ip, _ in self._ready(service)]
        return []

    def _ready(self, service):
        """Each ready pod's IP, with its ports by name."""
        name, namespace = service["metadata"]["name"], service["metadata"]["namespace"]
        path = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
        return [
            (endpoint["addresses"][0], {p["name"]: p["port"] for p in part["ports"] or []})
            for part in self._list(f"{path}?labelSelector=kubernetes.io/service-name={name}")
            for endpoint in part["endpoints"] or []
            if endpoint["conditions"]["ready"]
        ]

    def _proxy(self, service, port_name):
        async def forward(reader, writer):
            with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
                if ready := self._ready(service):
                    ip, ports = random.choice(ready)
                    replies, requests = await asyncio.open_connection(ip, ports[port_name])
                    await asyncio.gather(_copy(reader, requests), _copy(replies, writer))

        return forward

    def _list(self, path):
        return self._api.request("GET", path)["items"]


async def _copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
