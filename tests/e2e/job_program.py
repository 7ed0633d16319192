"""A Ray job with a name and a team, which holds resources in the way that it is told to.

It takes orders as `ray_program.py` does. `ray job submit` passes a job's name and metadata to its
driver in the same variable that the test sets.
"""

import threading
import time

import ray

from tests.e2e.ray_program import take_orders


@ray.remote
class Resident:
    def is_up(self):
        return True


@ray.remote(num_cpus=1)
def brief_task():
    time.sleep(0.05)


def trial(config):
    time.sleep(600)


class JobOrders:
    def __init__(self, folder):
        self._folder = folder
        self._actor = None

    def start_actor(self, **options):
        self._actor = Resident.options(**options).remote()
        return ray.get(self._actor.is_up.remote())

    def stream_tasks(self):
        """Each task is far shorter than the time between two samples."""

        def stream():
            while True:
                ray.get([brief_task.remote() for _ in range(200)])

        ray.get(brief_task.remote())
        threading.Thread(target=stream, daemon=True).start()

    def tune(self):
        from ray import tune

        where = tune.RunConfig(storage_path=str(self._folder), verbose=0)
        tuner = tune.Tuner(trial, tune_config=tune.TuneConfig(num_samples=2), run_config=where)
        threading.Thread(target=tuner.fit, daemon=True).start()

    def serve(self, app):
        from ray import serve

        serve.start(proxy_location="Disabled")
        model = serve.deployment(ray_actor_options={"num_cpus": 1})(type("Model", (), {}))
        serve.run(model.bind(), name=app, route_prefix=None)


if __name__ == "__main__":
    take_orders(JobOrders)
