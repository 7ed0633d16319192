"""A Ray driver that takes orders: a JSON line `[method, arguments]` in, a JSON line out.

Its tasks run until they are released, so the demand that a test sees does not depend on timing.
Nothing is retried or restarted, so work that loses its node fails.
"""

import json
import os
import sys
import time
from pathlib import Path

import ray
from ray.autoscaler.sdk import request_resources
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

TIMEOUT_S = 90


@ray.remote(max_retries=0)
def held_task(folder, number):
    Path(folder, f"started-{number}").touch()
    while not Path(folder, f"release-{number}").exists():
        time.sleep(0.05)
    return os.environ["RAY_CLOUD_INSTANCE_ID"]


@ray.remote(max_restarts=0)
class Resident:
    def __init__(self):
        self._calls = 0

    def count_call(self):
        self._calls += 1
        return self._calls

    def instance_id(self):
        return os.environ["RAY_CLOUD_INSTANCE_ID"]


class Orders:
    def __init__(self, folder):
        self._folder = folder
        self._tasks = []
        self._actors = {}
        self._group = None

    def submit_tasks(self, count, **resources):
        for _ in range(count):
            task = held_task.options(**resources)
            self._tasks.append(task.remote(str(self._folder), len(self._tasks)))

    def running_tasks(self):
        return len(list(self._folder.glob("started-*")))

    def finish_tasks(self):
        """The instance that each task ran on."""
        for number in range(len(self._tasks)):
            (self._folder / f"release-{number}").touch()
        return ray.get(self._tasks, timeout=TIMEOUT_S)

    def create_group(self, bundles, strategy):
        self._group = ray.util.placement_group(bundles, strategy)

    def remove_group(self):
        ray.util.remove_placement_group(self._group)

    def start_actor(self, name, node_id=None, bundle=None, **options):
        if node_id is not None:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node_id, soft=False)
        if bundle is not None:
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(self._group, bundle)
        self._actors[name] = Resident.options(**options).remote()

    def locate_actor(self, name):
        return ray.get(self._actors[name].instance_id.remote(), timeout=TIMEOUT_S)

    def count_call(self, name):
        return ray.get(self._actors[name].count_call.remote(), timeout=TIMEOUT_S)

    def kill_actor(self, name):
        ray.kill(self._actors.pop(name))

    def start_detached_actor(self, name):
        options = {"namespace": "app", "lifetime": "detached", "num_cpus": 0}
        actor = Resident.options(name=name, **options).remote()
        ray.get(actor.count_call.remote(), timeout=TIMEOUT_S)

    def kill_detached_actor(self, name):
        ray.kill(ray.get_actor(name, namespace="app"))

    def request_resources(self, **request):
        request_resources(**request)

    def autoscaler_keys(self):
        """The entries of the GCS's key-value store that concern autoscaling."""
        return {
            key.decode(): value.decode("latin-1")
            for space in (None, b"__autoscaler")
            for key in internal_kv._internal_kv_list(b"", namespace=space)
            if b"autoscal" in key.lower()
            and (value := internal_kv._internal_kv_get(key, namespace=space)) is not None
        }

    def prometheus_targets(self):
        """Ray's service-discovery content."""
        from ray._private.metrics_agent import PrometheusServiceDiscoveryWriter

        writer = PrometheusServiceDiscoveryWriter(os.environ["RAY_ADDRESS"], str(self._folder))
        return json.loads(writer.get_file_discovery_content())[0]["targets"]


def take_orders(make_orders):
    # Ray prints to standard output too, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.stdout.reconfigure(line_buffering=True)
    ray.init()
    orders = make_orders(Path(sys.argv[1]))
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(orders, method)(**arguments)), file=answers, flush=True)


if __name__ == "__main__":
    take_orders(Orders)
