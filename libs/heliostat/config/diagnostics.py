"""What reading a config gives: the spec, and all that there is to say about the file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple, Self

from heliostat.config.parsing.document import Document
from heliostat.model.spec import ClusterSpec

LAUNCHER_KIND = "launcher"


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    INFO = "info"


class DiagnosticCode(StrEnum):
    """Programs rely on these names. `docs/kuberay-config.md` says what each one means."""

    GROUP_SET_ASIDE = "GROUP_SET_ASIDE"
    OPERATOR_REJECTS = "OPERATOR_REJECTS"
    API_SERVER_REJECTS = "API_SERVER_REJECTS"
    KUEUE_REJECTS = "KUEUE_REJECTS"
    UNSIZED = "UNSIZED"
    AUTOSCALING_OFF = "AUTOSCALING_OFF"
    NEEDS_V2 = "NEEDS_V2"
    CONFLICT = "CONFLICT"
    NOT_HONOURED = "NOT_HONOURED"
    RESIZE_OFF = "RESIZE_OFF"
    IDLE_TERMINATION_OFF = "IDLE_TERMINATION_OFF"
    SUSPENDED = "SUSPENDED"
    POD_MAY_FAIL = "POD_MAY_FAIL"
    OWN_COMMAND = "OWN_COMMAND"
    NO_TPU_HEAD = "NO_TPU_HEAD"
    NO_RESOURCES = "NO_RESOURCES"
    DEVICES_NOT_TOLD = "DEVICES_NOT_TOLD"
    UNPRICED = "UNPRICED"
    POLICY = "POLICY"
    MISPLACED = "MISPLACED"
    SUSPECT_RESOURCE = "SUSPECT_RESOURCE"
    DEFAULT_MAXIMUM = "DEFAULT_MAXIMUM"
    KUEUE = "KUEUE"
    KUEUE_PODS = "KUEUE_PODS"
    POLICY_UNSEEN = "POLICY_UNSEEN"
    MEMORY_ASSUMED = "MEMORY_ASSUMED"
    SPOT_PREFERRED = "SPOT_PREFERRED"
    RAY_DIFFERS = "RAY_DIFFERS"
    RAY_FAILS = "RAY_FAILS"

    @property
    def severity(self) -> Severity:
        if self in (
            DiagnosticCode.GROUP_SET_ASIDE,
            DiagnosticCode.OPERATOR_REJECTS,
            DiagnosticCode.API_SERVER_REJECTS,
            DiagnosticCode.KUEUE_REJECTS,
            DiagnosticCode.UNSIZED,
        ):
            return Severity.ERROR
        if self in (
            DiagnosticCode.KUEUE_PODS,
            DiagnosticCode.POLICY_UNSEEN,
            DiagnosticCode.MEMORY_ASSUMED,
            DiagnosticCode.SPOT_PREFERRED,
            DiagnosticCode.RAY_DIFFERS,
            DiagnosticCode.RAY_FAILS,
        ):
            return Severity.INFO
        return Severity.WARNING


class Difference(NamedTuple):
    """One value of a node type, such as `resources.GPU`, as each reads it. None is absent."""

    key: str
    ray: float | str | None
    heliostat: float | str | None


@dataclass(frozen=True, slots=True)
class Diagnostic:
    code: DiagnosticCode
    message: str
    place: str = ""
    """The source, line and field in words."""
    line: int | None = None
    field: str = ""
    group: str = ""
    difference: Difference | None = None

    @classmethod
    def at(cls, part: Document, code: DiagnosticCode, message: str, group: str = "") -> Self:
        return cls(code, message, part.place(), part.line(), part.field(), group)

    @property
    def severity(self) -> Severity:
        return self.code.severity

    @property
    def sentence(self) -> str:
        text = f"{self.place}: {self.message}" if self.place else self.message
        # An escape in a user's key can make half a character, which protobuf would refuse.
        return text.encode(errors="backslashreplace").decode()


class Declared(NamedTuple):
    """A node type as Ray's config would write it: with zeros, and with no implied labels."""

    resources: Mapping[str, float]
    labels: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Config:
    spec: ClusterSpec
    warnings: tuple[str, ...] = ()
    """For the log and for status: each diagnostic that is an error or a warning."""
    diagnostics: tuple[Diagnostic, ...] = ()
    kind: str = LAUNCHER_KIND
    namespace: str = ""
    declared: Mapping[str, Declared] = field(default_factory=dict)
    launcher: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """A launcher file whole, for its provider. It may hold secrets."""

    @property
    def sound(self) -> bool:
        return all(each.severity is not Severity.ERROR for each in self.diagnostics)

    def without(self, *codes: DiagnosticCode) -> Self:
        gone = [each for each in self.diagnostics if each.code in codes]
        sentences = {each.sentence for each in gone}
        return replace(
            self,
            warnings=tuple(each for each in self.warnings if each not in sentences),
            diagnostics=tuple(each for each in self.diagnostics if each not in gone),
        )

    def noting(self, diagnostics: Iterable[Diagnostic]) -> Self:
        added = tuple(diagnostics)
        warnings = (each.sentence for each in added if each.severity is not Severity.INFO)
        return replace(
            self, warnings=(*self.warnings, *warnings), diagnostics=(*self.diagnostics, *added)
        )
