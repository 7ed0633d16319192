"""What the API server would refuse or drop, among the fields that bear on scaling."""

from collections.abc import Iterator

from pydantic import BaseModel

from heliostat.config.diagnostics import Diagnostic, DiagnosticCode
from heliostat.config.kuberay import schema
from heliostat.config.labels import is_dns_name
from heliostat.config.parsing.document import Document, did_you_mean, shown

# The CRD's other fields, which are the operator's business.
_NOT_READ: dict[type[BaseModel], str] = {
    schema.CrdSpec: "authOptions gcsFaultToleranceOptions headGroupSpec headServiceAnnotations "
    "historyServerOptions idleTerminationOptions managedBy networkPolicy tlsOptions "
    "upgradeStrategy",
    schema.AutoscalerOptions: "args command env envFrom image imagePullPolicy resources "
    "securityContext volumeMounts",
    schema.GroupSpec: "enableIngress headService ingressOptions serviceType",
    schema.WorkerGroup: "replicas scaleStrategy",
    schema.Requirements: "claims",
}
_CHOICES = {"upscalingMode": ("Default", "Aggressive", "Conservative"), "version": ("v1", "v2")}
_UNQUOTED = (
    "enableInTreeAutoscaling",
    "idleTimeoutSeconds",
    "maxReplicas",
    "minReplicas",
    "numOfHosts",
    "priority",
    "replicas",
    "suspend",
)


def misspelt_keys(part: Document, model: type[BaseModel]) -> Iterator[tuple[Document, str]]:
    """Each key that is nearly a known one, with the cause. Its default may be no limit at all."""
    # What an API server sends has passed its CRD, which may be newer than ours.
    if part.root is not None:
        for key in _unknown_keys(part, model):
            if hint := did_you_mean(key, _known_keys(model), cutoff=0.8):
                yield part.part(key), f"unknown key{hint}"


def name_refusals(metadata: Document, name: str) -> Iterator[Diagnostic]:
    if not is_dns_name(name):
        cause = f"must be lower-case letters, digits, '-' and '.', not {shown(name)}"
        yield _refusal(metadata.part("name"), cause)


def cluster_refusals(spec: Document) -> Iterator[Diagnostic]:
    options = spec.part("autoscalerOptions")
    for part, model in ((spec, schema.CrdSpec), (options, schema.AutoscalerOptions)):
        for key, cause in misspelt_keys(part, model):
            yield _refusal(key, cause)
        yield from _section(part, model, "")
    for name, choices in _CHOICES.items():
        if (given := options.part(name)).data not in (None, *choices):
            yield _refusal(given, f"must be one of {', '.join(choices)}, not {shown(given.data)}")
    yield from _needs_quotes(spec.part("rayVersion"), (int, float), "")


def group_refusals(part: Document, group: schema.GroupSpec, name: str) -> Iterator[Diagnostic]:
    requirements = part.part(*schema.RAY_CONTAINER, "resources")
    yield from _section(part, type(group), name)
    yield from _section(requirements, schema.Requirements, name)
    texts = [part.part("rayStartParams"), part.part("resources")]
    for mapping in (*texts, part.part("template", "spec", "nodeSelector")):
        for key in mapping.data or ():
            yield from _needs_quotes(mapping.part(key), (int, float), name)
    # Unlike a pod's own, a quantity in a custom resource is a whole number or text.
    for mapping in (requirements.part("limits"), requirements.part("requests")):
        for key in mapping.data or ():
            yield from _needs_quotes(mapping.part(key), (float,), name)


def _section(part: Document, model: type[BaseModel], group: str) -> Iterator[Diagnostic]:
    misspelt = {key.keys[-1] for key, _ in misspelt_keys(part, model)}
    for key in _unknown_keys(part, model):
        if key not in misspelt:
            cause = "not honoured; KubeRay 1.7 has no such field, so kubectl refuses it there"
            yield Diagnostic.at(part.part(key), DiagnosticCode.NOT_HONOURED, cause, group)
    for key in _known_keys(model):
        if key in _UNQUOTED and isinstance((value := part.part(key)).data, str):
            yield _refusal(value, f"{shown(value.data)} must not be in quotes", group)


def _needs_quotes(value: Document, kinds: tuple[type, ...], group: str) -> Iterator[Diagnostic]:
    if isinstance(value.data, kinds):
        yield _refusal(value, f"{shown(value.data).lower()} must be in quotes", group)


def _known_keys(model: type[BaseModel]) -> list[str]:
    return [str(each.alias) for each in model.model_fields.values()] + _NOT_READ[model].split()


def _unknown_keys(part: Document, model: type[BaseModel]) -> list[str]:
    known = _known_keys(model)
    given = part.data if isinstance(part.data, dict) else {}
    return [str(key) for key, value in given.items() if key not in known and value is not None]


def _refusal(part: Document, cause: str, group: str = "") -> Diagnostic:
    message = f"{cause}; Kubernetes refuses the manifest as it is"
    return Diagnostic.at(part, DiagnosticCode.API_SERVER_REJECTS, message, group)
