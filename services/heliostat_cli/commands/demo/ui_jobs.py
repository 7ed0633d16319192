"""The Ray jobs of `heliostat demo --ui`. Their work only sleeps, and their GPUs are logical ones.

The arguments are a key of `JOBS`, the job's name and its team.
"""

import os
import sys
import threading
import time

import ray
from ray.job_config import JobConfig
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

ON_A_T4 = {"num_cpus": 2, "num_gpus": 1, "accelerator_type": "T4"}
ON_AN_A100 = {"num_cpus": 2, "num_gpus": 1, "accelerator_type": "A100"}


class EmbeddingCache:
    """It outlives its job, and nothing calls it again."""


class ChatModel:
    """It stands for an LLM server, and loads no model."""


def train_fold() -> None:
    time.sleep(30)


def clean_partition() -> None:
    time.sleep(25)


def index_shard() -> None:
    time.sleep(40)


def notebook() -> None:
    options = ON_AN_A100 | {"name": "embedding-cache", "lifetime": "detached"}
    ray.get(ray.remote(EmbeddingCache).options(**options).remote().__ray_ready__.remote())


def chat_api() -> None:
    from heliostat.client.models import record_model

    model = ray.remote(ChatModel).options(name="chat-model", **ON_A_T4).remote()
    ray.get(model.__ray_ready__.remote())
    record_model(
        "chat",
        "ChatModel",
        model_id="demo/pretend-7b",
        gpu_type="T4",
        replicas=1,
        gpus_per_replica=1,
    )
    threading.Event().wait()


def train_ranker() -> None:
    task = ray.remote(train_fold).options(**ON_A_T4)
    ray.get([task.remote() for _ in range(3)])


def clean_logs() -> None:
    task = ray.remote(clean_partition).options(num_cpus=3)
    ray.get([task.remote() for _ in range(3)])


def build_index() -> None:
    group = ray.util.placement_group([{"CPU": 7}] * 2, strategy="STRICT_PACK", name="index-shards")
    inside = PlacementGroupSchedulingStrategy(group)
    task = ray.remote(index_shard).options(num_cpus=7, scheduling_strategy=inside)
    ray.get([task.remote(), task.remote()])


JOBS = {
    "notebook": notebook,
    "chat-api": chat_api,
    "train-ranker": train_ranker,
    "clean-logs": clean_logs,
    "build-index": build_index,
}


def end_with_the_demo() -> None:
    """The demo never writes to this pipe, so it closes when the demo ends, however that happens."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    kind, name, team = sys.argv[1:]
    threading.Thread(target=end_with_the_demo, daemon=True).start()
    # The same metadata as `ray job submit` gives, which needs Ray's dashboard.
    metadata = {"job_submission_id": name, "team": team}
    ray.init(job_config=JobConfig(metadata=metadata), namespace=team, log_to_driver=False)
    JOBS[kind]()


if __name__ == "__main__":
    main()
