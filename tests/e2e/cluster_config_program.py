"""A Ray driver whose Train and Data jobs read Ray's cluster config. See `ray_program.py`."""

import os
import time

import ray

from tests.e2e.batch_program import in_background
from tests.e2e.ray_program import TIMEOUT_S, Orders, take_orders


class ConfigOrders(Orders):
    def __init__(self, folder):
        super().__init__(folder)
        self._runs = {}

    def has_config(self):
        return ray._private.state.state.get_cluster_config() is not None

    def start_training(self, name, workers):
        """Its workers make a file of that name."""
        from ray.train import RunConfig, ScalingConfig
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        mark = self._folder / name
        trainer = DataParallelTrainer(
            lambda: mark.touch(),
            scaling_config=ScalingConfig(num_workers=workers),
            run_config=RunConfig(name=name, storage_path=str(self._folder / "results")),
        )
        self._runs[name] = in_background(trainer.fit)

    def training_error(self, name):
        """Waits for the run to end."""
        from ray.train.v2.api.exceptions import ControllerError

        try:
            self._runs[name].get(TIMEOUT_S)
        except ControllerError as error:
            return str(error)
        return None

    def start_pipeline(self):
        """It keeps one CPU busy. V2 is the default autoscaler of Ray Data 2.55 and 2.58."""
        os.environ["RAY_DATA_CLUSTER_AUTOSCALER"] = "V2"
        os.environ["RAY_DATA_CLUSTER_UTIL_AVG_WINDOW_S"] = "1"
        os.environ["RAY_DATA_MIN_GAP_BETWEEN_AUTOSCALING_REQUESTS"] = "1"
        import ray.data

        rows = ray.data.range(2, override_num_blocks=2)
        in_background(rows.map_batches(lambda _: time.sleep(3600)).materialize)


if __name__ == "__main__":
    take_orders(ConfigOrders)
