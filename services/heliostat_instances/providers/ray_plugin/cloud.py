"""One of Ray's plugins. Its calls block, and belong in a thread."""

import contextlib
import copy
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from heliostat.config.diagnostics import Config
from heliostat.errors import HeliostatError, InvalidInputError, UnsupportedError
from heliostat_instances.providers.ray_plugin import cloud_fixes
from heliostat_instances.providers.ray_plugin import internals as ray
from heliostat_instances.providers.ray_plugin.config import plugin_section

_NO_VERDICT = re.compile(r"Internal|Unavailable|Timeout")


@dataclass(frozen=True, slots=True)
class CloudMachine:
    id: str
    node_type: str
    is_head: bool
    status: str
    launch_id: str
    launch_hash: str
    ip: str


def is_refusal(error: HeliostatError) -> bool:
    """The cloud has said no. After any other failure a machine may yet appear."""
    if (category := getattr(error.__cause__, "category", None)) is not None:
        return not _NO_VERDICT.search(str(category))
    is_our_file = isinstance(error.__cause__, KeyError | FileNotFoundError)
    return is_our_file or ray.NO_ROOM.search(ray.whole_text(error.__cause__ or error)) is not None


def launch_hash(config: Config, node_type: str) -> str:
    """It reads the SSH keys."""
    return ray.load().hash_launch(node_config(config, node_type), config.launcher.get("auth", {}))


def node_config(config: Config, node_type: str) -> dict[str, Any]:
    entry = config.launcher["available_node_types"][node_type]
    return copy.deepcopy(entry.get("node_config") or {})


class _Connection:
    """One plugin object, made on first use, with the locks that a call stuck in it may hold."""

    def __init__(self, make: Callable[[], Any], is_single_threaded: bool) -> None:
        self._turn = threading.RLock() if is_single_threaded else contextlib.nullcontext()
        self._make, self._making = make, threading.Lock()
        self._plugin: Any = None

    @property
    def plugin(self) -> Any:
        with self._making:
            if self._plugin is None:
                self._plugin = self._make()
        return self._plugin

    def __enter__(self) -> Any:
        plugin = self.plugin
        self._turn.__enter__()
        return plugin

    def __exit__(self, *_: object) -> None:
        self._turn.__exit__(None, None, None)


class Cloud:
    def __init__(self, config: Config) -> None:
        """Loads the plugin's code, but leaves it to the first call to contact the cloud."""
        self._name, self._section = config.spec.name, plugin_section(config)
        internals = ray.load()
        try:
            self._kind = cloud_fixes.corrected(internals.plugin_class(self._section))
        except Exception as error:
            cause = ray.words_of(error)
            raise InvalidInputError(f"cannot load the {self._type} plugin: {cause}") from error
        if any(base.__name__ == "BatchingNodeProvider" for base in self._kind.__mro__):
            raise UnsupportedError("a plugin that is a BatchingNodeProvider cannot be used")
        self.launch_wait_s = cloud_fixes.launch_wait_s(self._kind)
        self.generation = 0
        """How many plugin objects have been given up as stuck."""
        self._connection = self._connect()

    @property
    def _type(self) -> str:
        return str(self._section["type"])

    @property
    def plugin(self) -> Any:
        return self._connection.plugin

    def replace_plugin(self) -> None:
        """Later calls go to a new plugin object. Those that are under way keep the old one."""
        self._connection = self._connect()
        self.generation += 1

    def list(
        self, known: Mapping[str, CloudMachine]
    ) -> tuple[dict[str, CloudMachine], list[str], bool]:
        """The machines, what was wrong with any of them, and whether the plugin is busy."""
        machines, faults = {}, []
        with self._connection as plugin:
            for machine_id in plugin.non_terminated_nodes({}):
                try:
                    machine = self._describe(plugin, machine_id)
                except Exception as error:
                    # One that was left out would be taken for gone, and be bought again.
                    machine = known.get(machine_id)
                    faults.append(f"cannot read the machine {machine_id}: {ray.words_of(error)}")
                if machine is not None:
                    machines[machine.id] = machine
            return machines, faults, not plugin.safe_to_scale()

    def create(self, config: Config, node_type: str, count: int, launch_id: str) -> Sequence[str]:
        """Returns the new machines' ids, or none if the plugin does not say."""
        tags = {
            ray.NAME_TAG: f"ray-{self._name}-worker",
            ray.KIND_TAG: ray.WORKER,
            ray.TYPE_TAG: node_type,
            ray.STATUS_TAG: ray.UNINITIALIZED,
            ray.LAUNCH_CONFIG_TAG: launch_hash(config, node_type),
            ray.LAUNCH_TAG: launch_id,
        }
        resources, labels = config.declared[node_type]
        whole = {name: x if x % 1 else int(x) for name, x in resources.items()}
        with self._connection as plugin:
            made = plugin.create_node_with_resources_and_labels(
                node_config(config, node_type), tags, count, whole, dict(labels)
            )
            plugin.post_process()
        return [str(each) for each in made] if isinstance(made, Mapping) else []

    def terminate(self, machine_ids: Sequence[str]) -> None:
        with self._connection as plugin:
            plugin.terminate_nodes([*machine_ids])
            plugin.post_process()

    def _connect(self) -> _Connection:
        # With this switch a plugin says that it cannot be called from several threads.
        return _Connection(self._make_plugin, bool(self._section.get("foreground_node_launch")))

    def _make_plugin(self) -> Any:
        made = self._kind(self._section, self._name)
        if self._type == "local" and "coordinator_address" not in self._section:
            ray.load().record_local_head(made)
        return made

    def _describe(self, plugin: Any, machine_id: str) -> CloudMachine | None:
        tags = plugin.node_tags(machine_id)
        if tags.get(ray.KIND_TAG) not in (ray.HEAD, ray.WORKER):
            return None
        return CloudMachine(
            id=machine_id,
            node_type=tags.get(ray.TYPE_TAG, ""),
            is_head=tags[ray.KIND_TAG] == ray.HEAD,
            status=tags.get(ray.STATUS_TAG, ray.UNINITIALIZED),
            launch_id=tags.get(ray.LAUNCH_TAG, ""),
            launch_hash=tags.get(ray.LAUNCH_CONFIG_TAG, ""),
            ip=self._ip(plugin, machine_id),
        )

    def _ip(self, plugin: Any, machine_id: str) -> str:
        # A new machine may have no network interface yet.
        with contextlib.suppress(Exception):
            return str(plugin.internal_ip(machine_id) or "")
        return ""
