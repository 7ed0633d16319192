"""Stand-ins for `ray.serve.llm`'s builders, which need vLLM.

They make real Serve deployments with the names, counts and bundles of Ray's, and load no model.
The first model is the ingress, which saves a process.
"""

from pathlib import Path

import yaml
from ray import serve
from ray.serve.config import GangSchedulingConfig


class Idle:
    def __init__(self, *_):
        pass


def _deployment(prefix, config, *others, gang_size=1):
    if isinstance(config, str):
        config = yaml.safe_load(Path(config).read_text())
    engine = config.get("engine_kwargs", {})
    device = {"GPU": 1}
    if "accelerator_type" in config:
        device[f"accelerator_type:{config['accelerator_type']}"] = 0.001
    devices = engine.get("tensor_parallel_size", 1) * engine.get("pipeline_parallel_size", 1)
    options = dict(config.get("deployment_config", {}))
    if gang_size > 1:
        options["num_replicas"] = options.get("num_replicas", 1) * gang_size
        options["gang_scheduling_config"] = GangSchedulingConfig(gang_size=gang_size)
    model_id = config["model_loading_config"]["model_id"]
    return serve.deployment(
        name=prefix + model_id.replace("/", "--").replace(".", "_"),
        placement_group_bundles=[device | {"CPU": 1}] + [device] * (devices - 1),
        ray_actor_options={"runtime_env": config.get("runtime_env", {})},
        graceful_shutdown_wait_loop_s=0.01,
        **options,
    )(Idle).bind(*others)


def build_openai_app(args):
    first, *rest = args["llm_configs"]
    return _deployment("LLMServer:", first, *(_deployment("LLMServer:", each) for each in rest))


def build_dp_openai_app(args):
    config = args["llm_config"]
    return _deployment("DPServer:", config, gang_size=config["engine_kwargs"]["data_parallel_size"])
