"""The API's `ProcessCluster` as a checked launcher file, and back."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import yaml

from heliostat.config.diagnostics import LAUNCHER_KIND, Config
from heliostat.config.loading import parse_config
from heliostat.config.parsing.document import Document, FieldError, did_you_mean
from heliostat.errors import InvalidInputError, RefusedError
from heliostat.files import text_of
from heliostat.model.resources import to_floats
from heliostat.model.spec import ClusterSpec
from heliostat.providers import PROCESS_PROVIDER
from heliostat_instances.clusters.backend import Spec
from heliostat_instances.providers.process import children
from heliostat_instances.providers.process.local_cluster.record import Head, Record

_SOURCE = "config"


class LauncherFile(NamedTuple):
    text: str
    config: Config

    @property
    def spec(self) -> ClusterSpec:
        return self.config.spec

    @property
    def head(self) -> Head:
        node_type = self.spec.node_types[self.spec.head_node_type]
        return Head(node_type.name, to_floats(node_type.resources), dict(node_type.labels))

    def read_back(self) -> Spec:
        limits = {
            name: {"min_workers": each.min_workers, "max_workers": each.max_workers}
            for name, each in self.spec.node_types.items()
            if name != self.spec.head_node_type or each.max_workers
        }
        return {"config": self.text, "max_workers": self.spec.max_workers, "limits": limits}


def parse(text: str) -> LauncherFile:
    # As Heliostat will read it from the disk.
    text = text_of(text.encode(errors="surrogatepass"), _SOURCE)
    config = parse_config(text, _SOURCE)
    if config.kind != LAUNCHER_KIND:
        raise InvalidInputError(
            f"the config is a {config.kind}; a local cluster needs a launcher file whose "
            f"provider.type is {PROCESS_PROVIDER!r}"
        )
    # Other providers load code or run commands, and this text may have come over the network.
    if config.spec.provider_type != PROCESS_PROVIDER:
        raise InvalidInputError(
            f"the config's provider.type is {config.spec.provider_type!r}; for a local cluster it "
            f"must be {PROCESS_PROVIDER!r}"
        )
    return LauncherFile(text, config)


def given_in(spec: Spec) -> LauncherFile:
    if "config" not in spec:
        raise InvalidInputError(
            f"a local cluster needs a launcher file whose provider.type is {PROCESS_PROVIDER!r}"
        )
    return parse(spec["config"])


def overridden(file: LauncherFile, name: str, overrides: Spec) -> LauncherFile:
    """`file` with the name and the limits. Unless they change something, its text is kept."""
    data = Document.parse(file.text, _SOURCE).data
    edits: dict[str, Any] = {}
    if name != file.spec.name:
        edits["cluster_name"] = name
    most = overrides.get("max_workers", file.spec.max_workers)
    if most != file.spec.max_workers:
        edits["max_workers"] = most
    entries = data["available_node_types"]
    if changed := _limited(entries, overrides.get("limits", {}), file.spec.head_node_type, most):
        edits["available_node_types"] = entries | changed
    if not edits:
        return file
    try:
        return parse(yaml.safe_dump(data | edits, sort_keys=False, allow_unicode=True))
    except FieldError as error:
        # Its line number is of a text that the user has not seen.
        raise InvalidInputError(f"{error.at.field()}: {error.cause}") from error
    except RecursionError as error:
        raise InvalidInputError(f"{_SOURCE}: nested too deeply") from error


def check_launchable(file: LauncherFile) -> None:
    children.require_ray("a local cluster")
    # Only now is psutil known to be there.
    from heliostat_instances.providers.process import spawn

    for name, node_type in file.spec.node_types.items():
        try:
            spawn.check_launchable(node_type)
        except InvalidInputError as error:
            raise InvalidInputError(f"node type {name!r}: {error}") from error


def check_same_cluster(file: LauncherFile, name: str, record: Record) -> None:
    """A cluster that was given a name of its own can still be updated from its first file."""
    if file.spec.name not in (name, record.name_in_file):
        raise RefusedError(
            f"the config's cluster_name is {file.spec.name!r}, and a cluster cannot be renamed; "
            f"set it to {name!r}"
        )
    for field in Head.__struct_fields__:
        old, new = getattr(record.head, field), getattr(file.head, field)
        if old != new:
            raise RefusedError(
                f"the head's {field.replace('_', ' ')} cannot change from {old!r} to {new!r} "
                "while it runs; delete the cluster and create it again"
            )


def _limited(
    entries: Mapping[str, Any], limits: Mapping[str, Mapping[str, int]], head: str, most: int
) -> dict[str, Any]:
    """Copies of the entries that change, since YAML's aliases let node types share one."""
    changed = {}
    for name, wanted in limits.items():
        if name not in entries:
            raise InvalidInputError(
                f"limits: {name!r} is not a node type of the config{did_you_mean(name, entries)}"
            )
        entry = entries[name]
        stated = {key: value for key, value in entry.items() if value is not None}
        current = {"min_workers": 0, "max_workers": 0 if name == head else most} | stated
        if edits := {key: value for key, value in wanted.items() if value != current.get(key)}:
            changed[name] = entry | edits
    return changed
