"""An ordinary Ray program, which knows nothing of Heliostat. It prints one line for each step.

A line that begins with `>` announces work, and one that begins with `<` reports its result.
"""

import os
import time

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

WORK_S = 2.0


def work() -> str:
    time.sleep(WORK_S)
    return os.environ["RAY_CLOUD_INSTANCE_ID"]


class Model:
    def where(self) -> str:
        return f"GPU {ray.get_gpu_ids()[0]} of {work()}"


def main() -> None:
    ray.init(log_to_driver=False)
    task = ray.remote(work)

    print("> Submitting 4 tasks of 1 CPU each", flush=True)
    places = ray.get([task.options(num_cpus=1).remote() for _ in range(4)])
    print(f"< The tasks ran on {' and '.join(sorted(set(places)))}", flush=True)

    print("> Starting an actor that needs 1 GPU (a logical one: no hardware is needed)", flush=True)
    model = ray.remote(Model).options(num_cpus=1, num_gpus=1).remote()
    print(f"< The actor answered from {ray.get(model.where.remote())}", flush=True)

    print("> Creating a placement group of 2 x 4 CPUs that must share a node", flush=True)
    group = ray.util.placement_group([{"CPU": 4}] * 2, strategy="STRICT_PACK")
    inside = task.options(num_cpus=4, scheduling_strategy=PlacementGroupSchedulingStrategy(group))
    places = ray.get([inside.remote(), inside.remote()])
    print(f"< Both of its bundles ran on {' and '.join(sorted(set(places)))}", flush=True)

    print("> Ending the program, so that its nodes fall idle", flush=True)
    ray.shutdown()


if __name__ == "__main__":
    main()
