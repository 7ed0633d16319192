"""A Ray driver that runs Ray Train or Ray Data until it is told to stop. See `ray_program.py`."""

import os
import time
from multiprocessing.pool import ThreadPool
from pathlib import Path

from tests.e2e.ray_program import TIMEOUT_S, Orders, take_orders

STEP_S = 0.25
BLOCKS = 800


def note_step(folder):
    """Each process has a log, which grows by a byte for each step."""
    with Path(folder, f"steps.{os.environ['RAY_CLOUD_INSTANCE_ID']}.{os.getpid()}").open(
        "a"
    ) as log:
        log.write(".")
    time.sleep(STEP_S)


def train(config):
    import ray.train

    while not Path(config["folder"], "stop").exists():
        if ray.train.get_preemption_info():
            Path(config["folder"], "preempted").touch()
        note_step(config["folder"])


def prepare(batch):
    time.sleep(STEP_S)
    return batch


class Predict:
    def __init__(self, folder):
        self._folder = folder

    def __call__(self, batch):
        note_step(self._folder)
        return batch


def in_background(function):
    """The thread of such a pool does not keep the driver up after a test has failed."""
    return ThreadPool(1).apply_async(function)


class BatchOrders(Orders):
    def start_training(self):
        from ray.train import RunConfig, ScalingConfig
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        trainer = DataParallelTrainer(
            train,
            train_loop_config={"folder": str(self._folder)},
            scaling_config=ScalingConfig(num_workers=1),
            run_config=RunConfig(storage_path=str(self._folder / "results")),
        )
        self._run = in_background(trainer.fit)

    def start_pipeline(self):
        """A stage of tasks, and then one of a single actor."""
        import ray.data

        rows = ray.data.range(BLOCKS, override_num_blocks=BLOCKS)
        rows = rows.map_batches(prepare, num_cpus=0.5, compute=ray.data.TaskPoolStrategy(size=1))
        rows = rows.map_batches(
            Predict,
            fn_constructor_args=[str(self._folder)],
            num_cpus=1,
            compute=ray.data.ActorPoolStrategy(size=1),
        )

        def consume():
            for _ in rows.iter_rows():
                if (self._folder / "stop").exists():
                    return

        self._run = in_background(consume)

    def steps(self):
        """For each process that has trained or predicted: its instance, and how many steps."""
        if self._run.ready():
            self._run.get()
        logs = sorted(self._folder.glob("steps.*"))
        return [(log.name.split(".")[1], log.stat().st_size) for log in logs]

    def stop(self):
        """Whether Train has told its worker of a pre-emption."""
        (self._folder / "stop").touch()
        self._run.get(TIMEOUT_S)
        return (self._folder / "preempted").exists()


if __name__ == "__main__":
    take_orders(BatchOrders)
