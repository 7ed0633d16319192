"""A job that leaves a detached actor on a GPU node, for `heliostat savings` to find."""

import ray


@ray.remote(num_gpus=1)
class Cache:
    def ready(self) -> str:
        return "The actor runs on a GPU node, and stays there after this job has ended."


ray.init(namespace="example")
cache = Cache.options(name="cache", lifetime="detached", get_if_exists=True).remote()
print(ray.get(cache.ready.remote()))
