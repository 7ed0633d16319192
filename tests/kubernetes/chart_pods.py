"""Does a kubelet's part for the chart's workloads, with folders for mounts and loopback ports."""

import asyncio
import base64
import contextlib
import dataclasses
import re
from collections.abc import Callable
from pathlib import Path

import grpc
import httpx2
from grpc_health.v1 import health_pb2, health_pb2_grpc

from heliostat.rpc.auth import Security, Tls
from heliostat.rpc.channel import Peer
from heliostat_cli import queries
from tests.cli.processes import COMMAND, environment, heliostat
from tests.kubernetes.api_server import core_path
from tests.support.ports import free_address, free_port
from tests.support.waiting import wait_until


def secret_data(api_server, namespace, name):
    data = api_server.request("GET", core_path(namespace, "secrets", name)).get("data", {})
    return {key: base64.b64decode(text) for key, text in data.items()}


def write_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _account(api_server, namespace, spec, folder):
    env = {"KUBECONFIG": str(folder / "absent")}
    if spec["automountServiceAccountToken"]:
        token = api_server.token(namespace, spec["serviceAccountName"])
        env |= api_server.in_cluster_env(folder / "account", namespace, token)
    return env


def run_jobs(api_server, namespace, folder, kind="jobs"):
    """Run each stored Job or CronJob once. One is tried again while its Role does not hold yet."""
    for job in api_server.request("GET", f"/apis/batch/v1/namespaces/{namespace}/{kind}")["items"]:
        spec = job["spec"].get("jobTemplate", job)["spec"]["template"]["spec"]
        (container,) = spec["containers"]
        assert container["command"] == ["heliostat"]
        env = _account(api_server, namespace, spec, folder / "job")

        def succeeds(args=container["args"], env=env):
            done = heliostat(*args, env=env)
            assert done.returncode == 0 or "forbidden" in done.stderr, done.stderr
            return done.returncode == 0

        wait_until(succeeds, "the Job to succeed")


class LocalPods:
    def __init__(self, api_server, namespace, folder, stack):
        self._api, self._namespace, self._folder, self._stack = api_server, namespace, folder, stack
        services = api_server.request("GET", core_path(namespace, "services"))["items"]
        self._addresses = {}
        for each in services:
            name, port = each["metadata"]["name"], each["spec"]["ports"][0]["port"]
            names = (f"{name}:{port}", f"{name}.{namespace}.svc:{port}")
            self._addresses |= dict.fromkeys(names, free_address())

    async def start(self, service, replica=0):
        name = f"heliostat-{service}"
        path = f"/apis/apps/v1/namespaces/{self._namespace}/deployments/{name}"
        spec = self._api.request("GET", path)["spec"]["template"]["spec"]
        (container,) = spec["containers"]
        root = self._folder / f"{service}-{replica}"
        ports = {each["name"]: each["containerPort"] for each in container["ports"]}
        served = ports.get("grpc") or ports["http"]
        address = free_address() if replica else self._addresses[f"{name}:{served}"]
        listening = {port: free_address() for port in ports.values()} | {served: address}
        moves = self._addresses | {
            f"{host}:{port}": to
            for port, to in listening.items()
            for host in ("0.0.0.0", "127.0.0.1")
        }
        mounts = container["volumeMounts"]
        moves |= {each["mountPath"]: str(root / each["name"]) for each in mounts}
        volumes = {each["name"]: each for each in spec["volumes"]}

        def refresh_mounts():
            for each in mounts:
                write_files(root / each["name"], self._files(volumes[each["name"]], spec))

        def moved(text):
            return re.sub("|".join(map(re.escape, moves)), lambda found: moves[found[0]], text)

        refresh_mounts()
        known = {"status.podIP": "127.0.0.1"}
        env = {
            each["name"]: moved(
                each.get("value") or known[each["valueFrom"]["fieldRef"]["fieldPath"]]
            )
            for each in container.get("env", [])
        }
        if "AUTOSCALER_METRIC_PORT" in env:
            env["AUTOSCALER_METRIC_PORT"] = str(free_port())
        env |= _account(self._api, self._namespace, spec, root)
        args = [re.sub(r"\$\((\w+)\)", lambda m: env[m[1]], moved(a)) for a in container["args"]]
        assert container["command"] == ["heliostat"]
        with (root / "output").open("wb") as output:
            process = await asyncio.create_subprocess_exec(
                *COMMAND, *args, env=environment(env), stdout=output, stderr=output
            )
        peer = None
        if "grpc" in ports:
            tls = Tls.load(*(root / "tls" / file for file in ("tls.crt", "tls.key", "ca.crt")))
            security = Security((root / "token" / "token").read_text(), tls)
            peer = await self._stack.enter_async_context(Peer(name, address, security))
        pod = LocalPod(process, peer, container, env, root, listening, refresh_mounts)
        self._stack.push_async_callback(pod.kill)
        return pod

    def _files(self, volume, spec):
        if projected := volume.get("projected"):
            (asked,) = (each["serviceAccountToken"] for each in projected["sources"])
            path = core_path(
                self._namespace, "serviceaccounts", spec["serviceAccountName"], "token"
            )
            made = self._api.request("POST", path, {"spec": {"audiences": [asked["audience"]]}})
            return {asked["path"]: made["status"]["token"].encode()}
        if source := volume.get("secret"):
            data = secret_data(self._api, self._namespace, source["secretName"])
            return {item["path"]: data[item["key"]] for item in source["items"]}
        if source := volume.get("configMap"):
            path = core_path(self._namespace, "configmaps", source["name"])
            return {k: v.encode() for k, v in self._api.request("GET", path)["data"].items()}
        return {}


@dataclasses.dataclass
class LocalPod:
    process: asyncio.subprocess.Process
    peer: Peer | None
    container: dict
    env: dict
    root: Path
    listening: dict[int, str]
    refresh_mounts: Callable[[], None]

    def output(self):
        return (self.root / "output").read_text()

    async def passes_probes(self):
        """A kubelet has no token and no certificate."""
        assert self.process.returncode is None, self.output()
        for kind in ("startup", "readiness", "liveness"):
            probe = self.container[f"{kind}Probe"]
            with contextlib.suppress(grpc.aio.AioRpcError, httpx2.TransportError):
                if await self._passes(**probe.get("grpc") or probe["httpGet"]):
                    continue
            return False
        return True

    async def _passes(self, port, service=None, path=None, scheme=None):
        if path:
            async with httpx2.AsyncClient(trust_env=False) as http:
                return (await http.get(f"{scheme}://{self.listening[port]}{path}")).is_success
        request = health_pb2.HealthCheckRequest(service=service)
        async with Peer("a probe", self.listening[port], Security()) as peer:
            reply = await health_pb2_grpc.HealthStub(peer.channel).Check(request, timeout=5)
        return reply.status == health_pb2.HealthCheckResponse.SERVING

    async def status(self):
        return await queries.status(self.peer)

    async def kill(self):
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()
