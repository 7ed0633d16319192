"""One test's use of a Ray head: its config, its Heliostat processes, and what Ray says of it."""

import asyncio
import contextlib
import json
import os
import secrets
import subprocess
import time
from collections import Counter
from pathlib import Path

import grpc
import yaml
from ray.core.generated import autoscaler_pb2 as ray_pb
from ray.core.generated.autoscaler_pb2_grpc import AutoscalerStateServiceStub

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.api.autoscaler.v1.autoscaler_pb2_grpc import AutoscalerServiceStub
from heliostat.api.instances.v1 import instances_pb2
from heliostat.api.instances.v1.instances_pb2_grpc import InstancesServiceStub
from heliostat.api.state.v1 import state_pb2
from heliostat.api.state.v1.state_pb2_grpc import StateServiceStub
from heliostat.api.telemetry.v1 import cost_pb2, telemetry_pb2
from heliostat.api.telemetry.v1.cost_pb2_grpc import CostServiceStub
from heliostat.api.telemetry.v1.telemetry_pb2_grpc import TelemetryServiceStub
from heliostat.model.fleet import Drain
from heliostat.model.plan import Removal
from heliostat.model.reason import Reason
from heliostat.wire.actor_list import read_actor_list
from heliostat.wire.cost import read_group_by
from heliostat.wire.plan import write_removal
from heliostat_instances.providers.process.provider import ProcessProvider
from tests.e2e.processes import HELIOSTAT, Driver, Server, without_own_settings
from tests.support.ports import free_address
from tests.support.waiting import wait_until

NAME = "e2e"
IDLE_TIMEOUT_S = 1.5
CALL_TIMEOUT_S = 30
SERVICES = ("autoscaler", "instances", "state", "telemetry")
"""Each comes before those that it calls."""

_CHANNEL_OPTIONS = (("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1))


def _call(address, token, stub, method, request):
    """Each call connects anew, since servers come and go."""
    with grpc.insecure_channel(address, _CHANNEL_OPTIONS) as channel:
        metadata = [("authorization", f"Bearer {token}")]
        return getattr(stub(channel), method)(request, timeout=CALL_TIMEOUT_S, metadata=metadata)


class Cluster:
    """Ray and Heliostat each require a token. Nodes of the head's earlier tests are hidden."""

    def __init__(self, head, folder, gcs_address=None, program="ray_program.py"):
        self.head, self.folder = head, folder
        self.gcs_address = gcs_address or head.address
        self.token = secrets.token_hex(16)
        self.config = folder / "cluster.yaml"
        self.state_dir = folder / "state"
        self.boot_hold = folder / "boot-hold"
        """While this file exists, new instances stay in their start."""
        self.addresses = {}
        self.servers = []
        self.prefix = []
        """What each server's command line begins with."""
        search_path = [str(Path(__file__).with_name("slow_boot")), os.environ.get("PYTHONPATH")]
        self.env = without_own_settings(head.env) | {
            "HELIOSTAT_TOKEN": self.token,
            "HELIOSTAT_STATE_DIR": str(self.state_dir),
            "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
            "E2E_BOOT_HOLD": str(self.boot_hold),
        }
        self._earlier = {node.node_id for node in self.ray_state().node_states}
        self.driver = Driver(head.env, folder, program)

    def close(self, nodes_stay=False):
        with contextlib.ExitStack() as steps:
            if not nodes_stay:
                steps.callback(
                    wait_until, lambda: not self.live_workers(), "Ray to lose its workers"
                )
            provider = ProcessProvider(NAME, self.gcs_address, self.state_dir / "nodes")
            steps.callback(lambda: asyncio.run(provider.remove_all()))
            steps.callback(self.driver.close)
            for server in self.servers:
                # A crash would leave the next test to wait for its claim to lapse.
                server.stop()
                # pytest shows this if the test has failed.
                print(f"--- {server.log.name}\n{server.log.read_text()}")

    # Starting Heliostat.

    def configure(self, node_types, **policy):
        document = {
            "cluster_name": NAME,
            "max_workers": 20,
            "idle_timeout_minutes": IDLE_TIMEOUT_S / 60,
            "head_node_type": "head",
            "provider": {"type": "process", "heliostat": policy},
            "available_node_types": {"head": {"resources": {"CPU": 0}}, **node_types},
        }
        self.config.write_text(yaml.safe_dump(document))

    def start(self, name, address, *command):
        server = Server([*self.prefix, *command], address, self.env, self.folder / f"{name}.log")
        self.servers.append(server)
        server.start()
        return server

    def run(self, *flags):
        """All four services in one process, with the config if there is one."""
        address = free_address()
        self.addresses = dict.fromkeys(SERVICES, address)
        config = ["--config", self.config] if self.config.exists() else []
        command = ["run", "--listen", address, "--gcs-address", self.gcs_address, *config, *flags]
        return self.start("run", address, HELIOSTAT, *command)

    def serve(self, *flags, state_address=None, link=None):
        """One process for each service, by name. Each listens before those that it calls exist.

        With `link`, the instances service calls that address in place of the state service.
        """
        self.addresses = {name: free_address() for name in SERVICES}
        self.addresses["state"] = state_address or self.addresses["state"]
        state, instances, telemetry = (
            f"--{name}-address={self.addresses[name]}"
            for name in ("state", "instances", "telemetry")
        )
        gcs, linked = f"--gcs-address={self.gcs_address}", link and f"--state-address={link}"
        own_flags = {
            "autoscaler": [state, instances, telemetry],
            "instances": [linked or state, telemetry, gcs, f"--config={self.config}"],
            "state": [gcs],
            "telemetry": [state],
        }
        servers = {}
        for name, address in self.addresses.items():
            command = ["serve", name, "--listen", address, *own_flags[name], *flags]
            servers[name] = self.start(name, address, HELIOSTAT, *command)
        return servers

    # What Heliostat says.

    def status_command(self):
        """The report of `heliostat status`, which must find scaling healthy."""
        command = [HELIOSTAT, "status", "--address", self.addresses["autoscaler"], "--output=json"]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    def status(self, token=None):
        request = autoscaler_pb2.GetStatusRequest()
        address, token = self.addresses["autoscaler"], token or self.token
        return _call(address, token, AutoscalerServiceStub, "GetStatus", request).status

    def wait_for_status(self, test, what):
        """The first healthy status that passes `test`."""
        return wait_until(lambda: (now := self.status()).healthy and test(now) and now, what)

    def wait_for_hosts(self, standing, **counts):
        """Until the worker types have exactly these numbers of hosts, all in this standing."""

        def as_counted(status):
            workers = [each for each in status.node_types if each.name != "head"]
            return all(
                getattr(each, name) == (counts.get(each.name, 0) if name == standing else 0)
                for each in workers
                for name in ("busy", "idle", "starting", "leaving", "lost")
            )

        return self.wait_for_status(as_counted, f"{standing} hosts to be {counts}")

    def plan(self):
        request = autoscaler_pb2.GetPlanRequest()
        return self._ask("autoscaler", AutoscalerServiceStub, "GetPlan", request).plan

    def actor_list(self):
        request = state_pb2.ListNodesWithActorsRequest()
        return read_actor_list(self._ask("state", StateServiceStub, "ListNodesWithActors", request))

    def close_node(self, instance_id):
        """Ask for the drain as a plan would, whatever Heliostat's own planner thinks."""
        request = state_pb2.GetSnapshotRequest()
        snapshot = self._ask("state", StateServiceStub, "GetSnapshot", request).snapshot
        request = instances_pb2.GetFleetRequest()
        fleet = self._ask("instances", InstancesServiceStub, "GetFleet", request).fleet
        removal = Removal(instance_id, "", Reason("TEST", "the test asked"), Drain.CLOSE)
        plan = instances_pb2.ApplyPlanRequest(
            request_id=secrets.token_hex(8),
            spec_version=fleet.spec_version,
            instances_version=fleet.instances_version,
            cluster_id=snapshot.cluster_id,
            removals=[write_removal(removal)],
        )
        self._ask("instances", InstancesServiceStub, "ApplyPlan", plan)

    def instances(self):
        """The workers, by id."""
        request = instances_pb2.ListInstancesRequest()
        listed = self._ask("instances", InstancesServiceStub, "ListInstances", request).instances
        return {each.id: each for each in listed if not each.is_head}

    def removals_of(self, instance_id):
        """How many were planned. A node whose first task is slow to start may refuse one."""
        removals = self.events(telemetry_pb2.EVENT_KIND_REMOVAL)
        return sum(each.instance_id == instance_id for each in removals)

    def events(self, kind):
        request = telemetry_pb2.ListEventsRequest(kind=kind, page_size=1000)
        return self._ask("telemetry", TelemetryServiceStub, "ListEvents", request).events

    def cost(self, by):
        request = cost_pb2.GetCostRequest(group_by=read_group_by(by))
        return self._ask("telemetry", CostServiceStub, "GetCost", request)

    def launches(self):
        """Hosts by node type, over the whole history."""
        hosts = Counter()
        for event in self.events(telemetry_pb2.EVENT_KIND_LAUNCH):
            hosts[event.node_type] += event.count
        return hosts

    def _ask(self, service, *call):
        return _call(self.addresses[service], self.token, *call)

    # What Ray says, through its own stubs.

    def ask_gcs(self, method, request):
        head = self.head
        return _call(head.address, head.token, AutoscalerStateServiceStub, method, request)

    def ray_state(self):
        reply = self.ask_gcs("GetClusterStatus", ray_pb.GetClusterStatusRequest())
        return reply.cluster_resource_state

    def give_notice(self, instance_id, seconds):
        """Drain a node as a cloud's pre-emption handler does. With 0, there is no deadline."""
        request = ray_pb.DrainNodeRequest(
            node_id=self.live_workers()[instance_id].node_id,
            reason=ray_pb.DRAIN_NODE_REASON_PREEMPTION,
            deadline_timestamp_ms=seconds and int((time.time() + seconds) * 1000),
        )
        assert self.ask_gcs("DrainNode", request).is_accepted

    def published(self):
        return self.ask_gcs("GetClusterStatus", ray_pb.GetClusterStatusRequest()).autoscaling_state

    def workers(self):
        """Every worker node that has ever joined."""
        nodes = self.ray_state().node_states
        return [n for n in nodes if n.node_id not in self._earlier and n.instance_id != "head"]

    def live_workers(self):
        """By instance id."""
        return {node.instance_id: node for node in self.workers() if node.status != ray_pb.DEAD}

    def joined(self):
        return Counter(node.ray_node_type_name for node in self.workers())

    def wait_for_tasks(self, count):
        wait_until(lambda: self.driver("running_tasks") == count, f"{count} tasks to run")

    def wait_for_no_workers(self):
        wait_until(lambda: not self.live_workers(), "every node to be drained")
        self.wait_for_hosts("idle")
        wait_until(lambda: not self.instances(), "every instance to be deleted")
