"""Ray's own set-up of one machine: file mounts, Docker, set-up commands and start commands."""

import copy
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from heliostat.config.diagnostics import Config
from heliostat.errors import HeliostatError
from heliostat_instances.providers.ray_plugin import internals as ray
from heliostat_instances.providers.ray_plugin.cloud import CloudMachine, node_config
from heliostat_instances.providers.ray_plugin.commands import Commands
from heliostat_instances.providers.ray_plugin.config import plugin_section

# The host's process table has those of its containers too. One that has ended has state Z.
# Where there is no /proc, as on macOS, there is no answer.
_COUNT_RAYLETS = (
    "cat /proc/self/stat >/dev/null && "
    "echo raylets=$(cat /proc/[0-9]*/stat 2>/dev/null | grep -c '(raylet) [^Z]')"
)
_SSH_PROBE = "uptime"
_COPYING = "copying files"


class _Steps:
    """Wraps a command runner, to name each step and to ask before Ray is started."""

    def __init__(
        self,
        runner: Any,
        commands: Commands,
        lists: Mapping[str, Sequence[str]],
        before_start: Callable[[], None],
    ) -> None:
        """`lists` has the file's commands by kind, in the order in which Ray runs them."""
        self._runner, self._commands, self._before_start = runner, commands, before_start
        self._ahead = [
            (command, kind, f"{kind} command {number} of {len(listed)}")
            for kind, listed in lists.items()
            for number, command in enumerate(listed, 1)
        ]
        self._has_started = False

    def run(self, cmd: object = None, *args: Any, **kwargs: Any) -> Any:
        self._commands.go_on()
        if found := next((each for each in self._ahead if each[0] == cmd), None):
            self._ahead.remove(found)
            _, kind, self._commands.step = found
            if kind == "start" and not self._has_started:
                self._has_started = True
                self._before_start()
        elif cmd != _SSH_PROBE:
            self._commands.step = _COPYING
        return self._runner.run(cmd, *args, **kwargs)

    def run_rsync_up(self, *args: Any, **kwargs: Any) -> Any:
        self._commands.step = _COPYING
        return self._runner.run_rsync_up(*args, **kwargs)

    def run_init(self, *args: Any, **kwargs: Any) -> Any:
        earlier, self._commands.step = self._commands.step, "starting the Docker container"
        outcome = self._runner.run_init(*args, **kwargs)
        self._commands.step = earlier
        return outcome

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)


class Updater:
    """Making it and each of its methods block."""

    def __init__(
        self,
        plugin: Any,
        config: Config,
        machine: CloudMachine,
        head_ip: str,
        commands: Commands,
        before_start: Callable[[], None],
    ) -> None:
        """`before_start` is called before the start commands, and can raise to prevent them."""
        file, name = copy.deepcopy(dict(config.launcher)), machine.node_type
        own = file["available_node_types"][name]
        self._plugin, self._id, self._commands = plugin, machine.id, commands
        commands.step = "the SSH connection"

        def listed(key: str) -> list[str]:
            return list(own[key] if own.get(key) is not None else file.get(key, []))

        head = {"RAY_HEAD_IP": head_ip}
        identity = head | {
            "RAY_CLOUD_INSTANCE_ID": machine.id,
            "RAY_NODE_TYPE_NAME": name,
            "RAY_CLOUD_INSTANCE_TYPE_NAME": _instance_type(node_config(config, name)),
        }
        # This is all that Ray 2.61's updater does with its `auth_mode`, which older ones do not
        # take. The token itself is one of the `file_mounts` that `ray up` gives the head.
        auth = {"RAY_AUTH_MODE": file["auth_mode"]} if file.get("auth_mode") else {}
        lists = {
            "initialization": _exporting(head, listed("initialization_commands")),
            "set-up": _exporting(head, listed("worker_setup_commands")),
            "start": _exporting(auth | identity, file.get("worker_start_ray_commands", [])),
        }
        mounts, synced = file.get("file_mounts", {}), file.get("cluster_synced_files", [])
        hashed = [file.get("worker_setup_commands", []), file.get("worker_start_ray_commands", [])]
        self._runtime_hash, contents_hash = ray.hash_runtime(mounts, synced, hashed)
        resources, labels = config.declared[name]
        self._updater = ray.load().updater(
            node_id=machine.id,
            provider_config=plugin_section(config),
            provider=plugin,
            auth_config=file.get("auth", {}),
            cluster_name=config.spec.name,
            file_mounts=mounts,
            initialization_commands=lists["initialization"],
            setup_commands=lists["set-up"],
            ray_start_commands=lists["start"],
            runtime_hash=self._runtime_hash,
            file_mounts_contents_hash=contents_hash,
            is_head_node=False,
            node_resources={key: x if x % 1 else int(x) for key, x in resources.items()},
            node_labels=dict(labels),
            cluster_synced_files=synced,
            rsync_options={key: file.get(key) for key in ("rsync_exclude", "rsync_filter")},
            process_runner=commands,
            use_internal_ip=True,
            docker_config=_docker(config, machine),
        )
        self._updater.cmd_runner = _Steps(self._updater.cmd_runner, commands, lists, before_start)

    def run(self) -> None:
        try:
            self._updater.run()
        except Exception as error:
            raise self._commands.without_secrets(error) from None
        # Ray hides the failure of a command, and shows it only in a tag.
        if getattr(self._updater, "exitcode", None) != 0:
            commands = self._commands
            raise HeliostatError(commands.failure or commands.with_log(f"{commands.step} failed"))

    def mark_done(self) -> None:
        """Otherwise Ray's v1 autoscaler, should it come back, would restart Ray there."""
        tags = {ray.STATUS_TAG: ray.UP_TO_DATE, ray.RUNTIME_CONFIG_TAG: self._runtime_hash}
        self._plugin.set_node_tags(self._id, tags)


def has_raylet(plugin: Any, config: Config, machine: CloudMachine, commands: Commands) -> bool:
    """Blocks. True unless the machine clearly says that it has none."""
    auth = copy.deepcopy(config.launcher.get("auth", {}))
    runner = plugin.get_command_runner(
        "", machine.id, auth, config.spec.name, commands, True, _docker(config, machine)
    )
    commands.step = "the check for a raylet"
    try:
        answer = runner.run(_COUNT_RAYLETS, timeout=10, with_output=True, run_env="host")
    except Exception as error:
        raise commands.without_secrets(error) from None
    return b"raylets=0" not in answer.split()


def _docker(config: Config, machine: CloudMachine) -> dict[str, Any]:
    own = config.launcher["available_node_types"][machine.node_type]
    return copy.deepcopy({**config.launcher.get("docker", {}), **(own.get("docker") or {})})


def _exporting(variables: dict[str, str], commands: list[str]) -> list[str]:
    exports = "".join(f"export {name}={shlex.quote(text)}; " for name, text in variables.items())
    return [exports + command for command in commands]


def _instance_type(node: dict[str, Any]) -> str:
    azure = node.get("azure_arm_parameters") or {}
    return str(node.get("InstanceType") or node.get("machineType") or azure.get("vmSize") or "")
