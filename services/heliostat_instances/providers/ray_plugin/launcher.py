"""A launcher file as Ray reads it: with its plugin's defaults, and with old forms translated."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from heliostat.config.diagnostics import Config, Diagnostic, DiagnosticCode
from heliostat.config.fields import ConfigSection, Count
from heliostat.config.launcher import MARK_OF_RAY_UP, launcher_config
from heliostat.config.parsing.document import Document
from heliostat.errors import InvalidInputError, UnsupportedError
from heliostat.providers import PLUGIN_PROVIDERS
from heliostat_instances.providers.ray_plugin import internals

_LEGACY = ("head_node", "worker_nodes")
# Ray has no defaults for an external plugin, and fails without these.
_FOR_EXTERNAL: dict[str, Any] = {
    "cluster_name": "default",
    "max_workers": 2,
    "setup_commands": [],
    "head_setup_commands": [],
    "worker_setup_commands": [],
    "cluster_synced_files": [],
}
_NO_HOSTS = {"type": "local", "head_ip": "", "worker_ips": []}


class _Limits(ConfigSection):
    """Ray compares these before we have read them, and they may be in quotes."""

    min_workers: Count = 0
    max_workers: Count = 0


def read_launcher(document: Document) -> Config:
    """It contacts no cloud and loads no plugin."""
    notes = []
    if _is_rays_local_defaults(document):
        document = replace(document, data=document.data | {"provider": _NO_HOSTS})
        cause = "these are Ray's defaults for the provider `local`, and name no hosts"
        notes.append(Diagnostic.at(document, DiagnosticCode.NO_RESOURCES, cause))
    if document.part("provider", "type").data not in PLUGIN_PROVIDERS:
        return launcher_config(document)
    try:
        ray = internals.load()
    except UnsupportedError as error:
        cause = f"the plugin's defaults are not applied, since {error}"
        try:
            config = launcher_config(document)
        except InvalidInputError as fault:
            raise InvalidInputError(f"{fault}; {cause}") from None
        return config.noting([Diagnostic.at(document, DiagnosticCode.NOT_HONOURED, cause)])
    whole = replace(document, data=_prepared(ray, document))
    config = launcher_config(whole).noting([*notes, *_refusals(ray, whole)])
    is_default = document.part("idle_timeout_minutes").data is None
    return replace(config, spec=replace(config.spec, idle_timeout_is_default=is_default))


def _is_rays_local_defaults(document: Document) -> bool:
    """Alone among the plugins' defaults, they do not say whose they are."""
    is_named_so = PurePath(document.source).parts[-2:] == ("local", "defaults.yaml")
    return is_named_so and isinstance(document.data, dict) and "provider" not in document.data


def _prepared(ray: internals.Internals, document: Document) -> dict[str, Any]:
    given: dict[str, Any] = {
        # A default here would run commands that the file has blanked out.
        key: [] if value is None else copy.deepcopy(value)
        for key, value in document.data.items()
        if value is not None or str(key).endswith("_commands")
    }
    given |= document.validate(_Limits).model_dump(exclude_unset=True)
    for key, value in given.items():
        if str(key).endswith("_commands") and not isinstance(value, list):
            raise document.error("must be a list of commands", key)
    if MARK_OF_RAY_UP in given:
        given = _before_ray_up(given)
    if given["provider"]["type"] == "external":
        given = _FOR_EXTERNAL | given
    is_legacy = "available_node_types" not in given and any(key in given for key in _LEGACY)
    if is_legacy:
        given = {key: {} for key in _LEGACY} | given
    try:
        # Ray 2.47 refuses a file of bare hosts that it has prepared itself.
        is_prepared = given["provider"]["type"] == "local" and MARK_OF_RAY_UP in given
        whole = given if is_prepared else ray.prepare_config(given)
    except Exception as error:
        if "available_node_types" in given and given["provider"]["type"] != "local":
            # Our own reading can name the place.
            launcher_config(document)
        raise document.error(f"Ray cannot read it: {internals.words_of(error)}") from error
    if is_legacy:
        whole = {key: value for key, value in whole.items() if key not in _LEGACY}
    has_a_place = given["provider"]["type"] == "local" or (is_legacy and given["worker_nodes"])
    if given.get("min_workers") and not has_a_place:
        # Ray drops it in silence. Left in, it is named as not honoured.
        whole["min_workers"] = given["min_workers"]
    return whole


def _before_ray_up(given: dict[str, Any]) -> dict[str, Any]:
    """Preparing it a second time would have `setup_commands` run twice on each machine."""
    if given["provider"]["type"] == "local" or "available_node_types" not in given:
        return given
    shared = given.get("setup_commands", [])
    own = {
        key: given[key][len(shared) :]
        for key in ("head_setup_commands", "worker_setup_commands")
        if key in given and given[key][: len(shared)] == shared
    }
    # The old fields are left over from the translation, or hold the head's role.
    return {key: value for key, value in given.items() if key not in _LEGACY} | own


def _as_ray_up_validates(whole: dict[str, Any]) -> dict[str, Any]:
    """`ray up` first lets the plugin fill in resources. AWS's does, and an external one may."""
    provider, entries = whole["provider"]["type"], whole["available_node_types"]
    checked = {key: value for key, value in whole.items() if key != "min_workers"}
    node_configs = [entry.get("node_config") for entry in entries.values()]
    has_instance_types = all(
        isinstance(each, dict) and "InstanceType" in each for each in node_configs
    )
    if provider == "external" or (provider == "aws" and has_instance_types):
        checked["available_node_types"] = {k: {"resources": {}} | v for k, v in entries.items()}
    return checked


def _refusals(ray: internals.Internals, whole: Document) -> Iterator[Diagnostic]:
    try:
        ray.validate_config(_as_ray_up_validates(whole.data))
    except Exception as error:
        place = whole.part(*getattr(error, "absolute_path", ()))
        rule = getattr(error, "validator", None)
        # Other messages of the schema quote the value, which may be a secret.
        is_safe = rule in (None, "required", "additionalProperties")
        cause = getattr(error, "message", str(error)) if is_safe else f"it breaks the rule {rule!r}"
        yield Diagnostic.at(
            place, DiagnosticCode.RAY_FAILS, f"Ray's own autoscaler would refuse it: {cause}"
        )
