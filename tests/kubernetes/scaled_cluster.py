"""The four services scaling a RayCluster on a real API server, with heartbeats in place of Ray."""

import asyncio
import contextlib
import json

from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat_instances.providers.kuberay.config import RayClusterConfig
from tests.kubernetes.api_server import cluster_path, core_path
from tests.kubernetes.manifests import group
from tests.kubernetes.operator import Operator
from tests.kubernetes.pods import GROUP, HEAD_GROUP
from tests.kubernetes.role_rules import allow_the_optional_role
from tests.services.stack import Stack
from tests.support.waiting import eventually

NAME = "ray"
GPU_TASK, CPU_TASK = {"GPU": 1}, {"CPU": 2}
BEAT_EVERY_S = 0.25


def gpu_group(name="gpu", **fields):
    return group(name, 1, {"nvidia.com/gpu": 1}, **fields)


def cpu_group(name="cpu", **fields):
    """Only these pods have room for a `CPU_TASK`."""
    return group(name, 2, **fields)


class ScaledCluster(Stack):
    """Each running pod is a node that takes one task of its kind, for as long as it is wanted."""

    def __init__(self, api, namespace, folder, monkeypatch):
        super().__init__(folder)
        self.api, self.namespace, self.provider = api, namespace, None
        self.gpu_tasks = self.cpu_tasks = 0
        self.running_tasks = {"gpu": 0, "cpu": 0}
        self._path = cluster_path(namespace, NAME)
        token = api.default_role_account(namespace, NAME)
        for name, value in api.in_cluster_env(folder / "account", namespace, token).items():
            monkeypatch.setenv(name, value)

    def source(self):
        return RayClusterConfig(self.namespace, NAME)

    @contextlib.asynccontextmanager
    async def scaling(self, manifest, *, optional_role=False, policy=None, **operator_options):
        if policy:
            manifest["metadata"]["annotations"]["heliostat/policy"] = json.dumps(policy)
        if optional_role:
            allow_the_optional_role(self.api, self.namespace, NAME)
        self.api.request("POST", cluster_path(self.namespace), manifest)
        with Operator(self.api, self.namespace, **operator_options) as self.operator:
            async with self.running(), asyncio.TaskGroup() as tasks:
                beating = tasks.create_task(self._play_ray())
                yield self
                beating.cancel()

    def stored(self):
        return self.api.request("GET", self._path)

    def groups(self):
        return {each["groupName"]: each for each in self.stored()["spec"]["workerGroupSpecs"]}

    def edit_groups(self, change):
        groups = list(self.groups().values())
        change(groups)
        self.api.request("PATCH", self._path, {"spec": {"workerGroupSpecs": groups}})

    def kubernetes_events(self):
        """The messages, by reason."""
        found = {}
        for each in self.api.request("GET", core_path(self.namespace, "events"))["items"]:
            assert each["involvedObject"]["uid"] == self.stored()["metadata"]["uid"]
            found.setdefault(each["reason"], []).append(each["message"])
        return found

    async def wait(self, probe, what):
        async def in_a_thread():
            return await asyncio.to_thread(probe) or await asyncio.sleep(BEAT_EVERY_S)

        return await eventually(in_a_thread, what, 120)

    async def wait_for_tasks(self, gpu=0, cpu=0):
        counts = {"gpu": gpu, "cpu": cpu}
        await self.wait(lambda: self.running_tasks == counts, f"tasks to run: {counts}")

    async def why(self):
        return str(await self.explain(""))

    async def _play_ray(self):
        stub, drained = state_pb2_grpc.StateServiceStub(self.peer.channel), set()
        while True:
            listed = await asyncio.to_thread(self.operator.pods)
            pods = {k: v for k, v in listed.items() if v["status"]["phase"] == "Running"}
            left, beats = {"gpu": self.gpu_tasks, "cpu": self.cpu_tasks}, []
            for name in sorted(pods.keys() - drained):
                node_type = pods[name]["metadata"]["labels"][GROUP]
                limits = pods[name]["spec"]["containers"][0]["resources"]["limits"]
                size = {"CPU": int(limits["cpu"]), "GPU": int(limits.get("nvidia.com/gpu", 0))}
                beat = state_pb2.HeartbeatRequest(
                    node_id=name, instance_id=name, node_type=node_type
                )
                beat.is_head = node_type == HEAD_GROUP
                beats.append(beat)
                if beat.is_head:
                    continue
                beat.total_resources.update(size | {"memory": 2**30})
                if left[kind := "gpu" if size["GPU"] else "cpu"]:
                    left[kind] -= 1
                else:
                    beat.available_resources.update(beat.total_resources)
                    beat.idle_duration.seconds = 100_000
            for beat in sorted(beats, key=lambda each: each.is_head):
                for kind, task in (("gpu", GPU_TASK), ("cpu", CPU_TASK)) if beat.is_head else ():
                    if left[kind]:
                        beat.waiting_bundles.add(count=left[kind], resources=task)
                if (await self.peer.call(stub.Heartbeat, beat)).HasField("drain"):
                    drained.add(beat.node_id)
                    beat.stopped = True
                    await self.peer.call(stub.Heartbeat, beat)
            self.running_tasks = {
                "gpu": self.gpu_tasks - left["gpu"],
                "cpu": self.cpu_tasks - left["cpu"],
            }
            await asyncio.sleep(BEAT_EVERY_S)
