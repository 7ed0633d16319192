"""Reads `idleTerminationOptions`, by which a cluster that nobody uses is suspended or deleted."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field
from pydantic.alias_generators import to_camel

from heliostat.config.diagnostics import Diagnostic, DiagnosticCode
from heliostat.config.fields import ConfigSection
from heliostat.config.kuberay.schema import Int32
from heliostat.config.parsing.document import Document, FieldError, did_you_mean
from heliostat.model.spec import IdleTermination

_KEYS = ("timeoutSeconds", "policy")


class _Options(ConfigSection):
    model_config = ConfigDict(alias_generator=to_camel)

    timeout_seconds: Annotated[Int32, Field(ge=0)]
    policy: Literal["Suspend", "Delete"] = "Suspend"


def read_idle_termination(spec: Document) -> tuple[IdleTermination | None, list[Diagnostic]]:
    """Options with a fault end no cluster, and scaling goes on."""
    part = spec.part("idleTerminationOptions")
    if part.data is None:
        return None, []
    try:
        for key in part.data if isinstance(part.data, dict) else ():
            if key not in _KEYS and (hint := did_you_mean(key, _KEYS)):
                raise part.error(f"unknown key{hint}", key)
        options = part.validate(_Options)
    except FieldError as error:
        cause = f"{error.cause}; until that is fixed, the cluster stays however long it is idle"
        return None, [Diagnostic.at(error.at, DiagnosticCode.IDLE_TERMINATION_OFF, cause)]
    return IdleTermination(float(options.timeout_seconds), options.policy == "Delete"), []
