"""One entry of a Serve config's `applications`, as the deployments that Serve would run.

The entry may come from a dashboard and hold secrets. Only names, counts, amounts and accelerator
types are taken from it: no other value may reach a record, a warning or an error.

Each application of Ray's builders has an ingress of 1 CPU. It is counted even with direct
streaming, where Ray starts none.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

from heliostat.config.parsing.document import Document, FieldError, did_you_mean
from heliostat.model.demand import Strategy
from heliostat_llm.bundles import (
    bundle_selectors,
    check_actor,
    reservation,
    shape_of,
    with_placement,
)
from heliostat_llm.deployment import Application, Deployment, Replicas
from heliostat_llm.engine_settings import engine_settings
from heliostat_llm.own_deployments import read_own_application
from heliostat_llm.scaling import Scaling, at_capacity, built_scaling, overridden, unread_options
from heliostat_llm.schema import (
    ActorOptions,
    ApplicationEntry,
    LlmConfig,
    Options,
    checked,
    refuse_near_misses,
)

_PLAIN, _DATA_PARALLEL, _SPLIT = "build_openai_app", "build_dp_openai_app", "build_pd_openai_app"
_BUILDER_OF_ARG = {"llm_configs": _PLAIN, "llm_config": _DATA_PARALLEL, "prefill_config": _SPLIT}
# Ray 2.61's router takes `llm_configs` too, but other applications run those models.
_ROUTER = "build_openai_router_app"
_INGRESS = "ingress_deployment_config"
_BUCKETS = ("s3://", "gs://", "abfss://", "azure://")
# Newer versions take 0.92. With the lower figure, no version is refused wrongly.
_VLLM_GPU_MEMORY = 0.9


class Lookups(Protocol):
    """Finds what an entry only points to. Its errors may quote paths, so it is for local files."""

    def llm_config(self, path: Document) -> Document: ...

    def architecture(self, model_id: str, source: str | None) -> str | None: ...

    def adapters(self, model_id: str, uri: str) -> int | None: ...


def read_application(
    document: Document, *, target_capacity: float | None = None, lookups: Lookups | None = None
) -> Application:
    """Raises `InvalidInputError` for an entry that Ray would refuse over its capacity settings.

    For a dict, pass `Document(source, entry, None)`. Without `lookups` no file is opened, and an
    LLM config that is given by path is left out with a warning.
    """
    entry = checked(document, ApplicationEntry)
    module, _, function = entry.import_path.replace(":", ".").rpartition(".")
    if module.startswith("ray.") and function in (*_BUILDER_OF_ARG.values(), _ROUTER):
        return _Reader(document, entry, target_capacity, lookups).read(function)
    place = document.place("import_path")
    warning = ""
    if module.startswith("ray."):
        hint = did_you_mean(function, _BUILDER_OF_ARG.values())
        warning = f"{place}: not one of Ray's LLM builders{hint}"
    builder = next((each for key, each in _BUILDER_OF_ARG.items() if key in entry.args), None)
    if builder:
        try:
            found = _Reader(document, entry, target_capacity, lookups).read(builder)
        except FieldError as error:
            warning = warning or f"{place}: not one of Ray's LLM builders"
            warning += f", and its args do not suit {builder}: {error}"
        else:
            guess = f"{place}: not one of Ray's LLM builders; its args are read as for {builder}"
            return replace(
                found,
                warnings=(guess, *found.warnings),
                conditions=(
                    f"application {entry.name} builds what {builder} would",
                    *found.conditions,
                ),
                complete=False,
            )
    found = read_own_application(entry.name, document, _listed(document), target_capacity)
    return replace(
        found,
        warnings=(warning, *found.warnings) if warning else found.warnings,
        need_known=found.need_known and not builder,
    )


def _listed(entry: Document) -> dict[str, Document]:
    """The entries of an application's `deployments`, by name."""
    found = {}
    for override in entry.part("deployments").entries():
        name = checked(override, Options).name
        if name is None or name in found:
            cause = "this key is required" if name is None else "this name is listed twice"
            raise override.error(cause, "name")
        found[name] = override
    return found


def read_llm_config(document: Document, lookups: Lookups | None = None) -> Application:
    """A bare LLM config, as the only model of a plain application."""
    entry = ApplicationEntry(import_path=_PLAIN)
    reader = _Reader(Document(document.source, {}, None), entry, None, lookups)
    reader.add_model(document, _PLAIN, None)
    reader.add_ingress()
    return reader.result()


class _Reader:
    def __init__(
        self,
        document: Document,
        entry: ApplicationEntry,
        capacity: float | None,
        lookups: Lookups | None,
    ) -> None:
        self._name, self._args = entry.name, document.part("args")
        self._capacity, self._lookups = capacity, lookups
        self._models: list[Deployment] = []
        self._companions: list[Deployment] = []
        self._warnings: list[str] = []
        self._conditions: list[str] = []
        self._full: dict[str, Replicas] = {}
        self._complete = True
        self._minimums: list[int] = []
        self._overrides = _listed(document)

    def read(self, builder: str) -> Application:
        if builder == _ROUTER:
            scaling = Scaling(Replicas.between(1, 10, 2))
            self._add_companion("RouterApplication", scaling, self._args.part(_INGRESS))
        else:
            for given, role in self._configs(builder):
                if (config := self._resolved(given)) is not None:
                    self.add_model(config, builder, role)
            self.add_ingress()
        if self._overrides and self._complete:
            names = [each.deployment for each in self._models + self._companions]
            cause = f"the application has no such deployment, only: {', '.join(names)}"
            raise next(iter(self._overrides.values())).error(cause, "name")
        return self.result()

    def result(self) -> Application:
        return Application(
            self._name,
            tuple(self._models),
            tuple(self._companions),
            warnings=tuple(dict.fromkeys(filter(None, self._warnings))),
            complete=self._complete,
            conditions=tuple(self._conditions),
            full_replicas=self._full,
        )

    def add_model(self, document: Document, builder: str, role: str | None) -> None:
        config = checked(document, LlmConfig)
        refuse_near_misses(document.part("engine_kwargs"))
        model_id, engine = config.model_loading_config.model_id, config.engine_kwargs
        self._check_model(document, config, builder)
        size = engine.data_parallel_size
        gang_size = size if size > 1 and builder != _PLAIN else None
        name = self._unique(_deployment_name(config, role))
        reserved = reservation(document, config)
        bundles, strategy = reserved.bundles, reserved.strategy
        options = document.part("deployment_config")
        scaling = built_scaling(options, gang_size)
        if role != "Prefill":
            self._minimums.append(scaling.replicas.minimum)
        self._warnings += reserved.warnings
        override = self._overrides.get(name)
        self._note_unread(options, override, in_group=True)
        replicas, changed = self._final(name, scaling, gang_size)
        if changed.placement_group_bundles:
            bundles = tuple(map(shape_of, changed.placement_group_bundles))
            strategy = strategy or Strategy.PACK
        if bundles and changed.placement_group_strategy:
            strategy = Strategy[changed.placement_group_strategy]
        if bundles and override:
            actor = changed.ray_actor_options or config.deployment_config.ray_actor_options
            fix = (
                "set ray_actor_options in the LLM config's deployment_config, or enlarge the bundle"
            )
            check_actor(override, actor or ActorOptions(), bundles[0], fix)
        merged = _merged(config.deployment_config, changed)
        selectors = bundle_selectors(merged, len(bundles), override or options) if bundles else ()
        uri = config.lora_config.dynamic_lora_loading_path if config.lora_config else None
        architecture = adapters = None
        if self._lookups:
            source = config.model_loading_config.model_source or model_id
            local = source if isinstance(source, str) else None
            architecture = self._lookups.architecture(model_id, local)
            adapters = self._lookups.adapters(model_id, uri) if uri else None
        self._models.append(
            Deployment(
                self._name,
                name,
                model_id,
                architecture,
                replicas,
                uses_lora=uri is not None,
                lora_adapters=adapters,
                tensor_parallel=engine.tensor_parallel_size,
                pipeline_parallel=engine.pipeline_parallel_size,
                gang_size=gang_size,
                gpu_type=reserved.accelerator,
                bundles=bundles,
                strategy=None if gang_size else strategy,
                selectors=selectors,
                gpu_memory=_gpu_memory(document, config),
            )
        )

    def add_ingress(self) -> None:
        options = self._args.part(_INGRESS)
        given = checked(options, Options)
        sleeps = self._complete and not any(self._minimums)
        own_class = self._args.part("ingress_cls_config", "ingress_cls").data
        name = given.name or _class_name(own_class) or "OpenAiIngress"
        self._add_companion(name, built_scaling(options, minimum=0 if sleeps else 1), options)

    def _add_companion(self, name: str, scaling: Scaling, options: Document) -> None:
        override = self._overrides.get(name)
        replicas, changed = self._final(name, scaling, None)
        merged = _merged(checked(options, Options), changed)
        if not merged.placement_group_bundles:
            merged = _merged(Options(ray_actor_options=ActorOptions()), merged)
        self._note_unread(options, override, in_group=bool(merged.placement_group_bundles))
        bare = Deployment(self._name, name, "", replicas=replicas, is_llm=False)
        self._companions.append(with_placement(bare, merged, override or options))

    def _final(
        self, name: str, scaling: Scaling, gang_size: int | None
    ) -> tuple[Replicas, Options]:
        """The replicas after any override and the target capacity, and that override."""
        changed = Options()
        if (override := self._overrides.pop(name, None)) is not None:
            changed, scaling = checked(override, Options), overridden(scaling, override, gang_size)
        self._warnings.append(scaling.warning)
        self._full[name] = scaling.replicas
        return at_capacity(scaling.replicas, self._capacity, gang_size), changed

    def _note_unread(self, *options: Document | None, in_group: bool) -> None:
        for each in filter(None, options):
            for setting, cause in unread_options(each, in_group=in_group):
                self._not_weighed(setting, cause)

    def _not_weighed(self, setting: Document, cause: str) -> None:
        self._warnings.append(f"{setting.place()}: {cause}")
        self._conditions.append(f"{setting.field()} adds nothing to the need")

    def _configs(self, builder: str) -> Iterator[tuple[Document, str | None]]:
        if builder == _DATA_PARALLEL:
            yield self._args.part("llm_config"), "DPServer"
        elif builder == _SPLIT:
            yield self._args.part("decode_config"), "Decode"
            yield self._args.part("prefill_config"), "Prefill"
        else:
            listed = self._args.part("llm_configs")
            if not isinstance(listed.data, list) or not listed.data:
                raise listed.error("must be a list of one or more LLM configs")
            yield from ((each, None) for each in listed.entries())

    def _resolved(self, given: Document) -> Document | None:
        if given.data is None:
            raise given.error("an LLM config, or the path of one, is required")
        if not isinstance(given.data, str):
            return given
        if self._lookups:
            return self._lookups.llm_config(given)
        self._complete = False
        self._warnings.append(f"{given.place()}: a path on the cluster, so this model is left out")
        return None

    def _check_model(self, document: Document, config: LlmConfig, builder: str) -> None:
        engine, lora = config.engine_kwargs, config.lora_config
        others = {each.model_id for each in self._models}
        at = document.part("model_loading_config", "model_id")
        if builder == _PLAIN and config.model_loading_config.model_id in others:
            raise at.error("another model of this application has the same id")
        if builder == _SPLIT and others - {config.model_loading_config.model_id}:
            raise at.error("prefill_config and decode_config must have the same model id")
        uri = lora.dynamic_lora_loading_path if lora else None
        if uri is not None and not uri.startswith(_BUCKETS):
            cause = f"Ray takes only a bucket here: {', '.join(_BUCKETS)}"
            raise document.error(cause, "lora_config", "dynamic_lora_loading_path")
        if builder == _SPLIT and engine.kv_transfer_config is None:
            self._warnings.append(
                f"{document.place('engine_kwargs')}: Ray 2.61 refuses this application until "
                "kv_transfer_config is set here; that does not change what it needs"
            )
        if builder == _PLAIN and engine.data_parallel_size > 1:
            cause = f"{_PLAIN} reserves nothing for this; {_DATA_PARALLEL} does"
            self._not_weighed(document.part("engine_kwargs", "data_parallel_size"), cause)

    def _unique(self, name: str) -> str:
        """Serve numbers a name that is taken, as those of the ids `a.b` and `a_b` would be."""
        taken = {each.deployment for each in self._models}
        numbered = (f"{name}_{number}" for number in range(1, len(taken) + 1))
        return next(each for each in (name, *numbered) if each not in taken)


def _merged(under: Options, over: Options) -> Options:
    return under.model_copy(update={key: getattr(over, key) for key in over.model_fields_set})


def _gpu_memory(document: Document, config: LlmConfig) -> float | None:
    if config.engine_kwargs.kv_cache_memory_bytes:
        # vLLM then sizes its cache by this, and not by a fraction of the GPU.
        return None
    stated = engine_settings([document.part("engine_kwargs")]).gpu_memory
    return stated or (None if "sglang" in str(config.server_cls).lower() else _VLLM_GPU_MEMORY)


def _deployment_name(config: LlmConfig, role: str | None) -> str:
    from_id = config.model_loading_config.model_id.replace("/", "--").replace(".", "_")
    prefix = role or _class_name(config.server_cls) or "LLMServer"
    return f"{prefix}:{config.deployment_config.name or from_id}"


def _class_name(import_path: object) -> str | None:
    found = isinstance(import_path, str) and re.fullmatch(r"[\w.]+[.:](\w+)", import_path)
    return found[1] if found else None
