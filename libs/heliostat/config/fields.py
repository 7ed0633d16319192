"""The kinds of value that config files hold. Numbers may be in quotes."""

from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from heliostat.model.resources import MAX_AMOUNT

# A century: "never" in practice, and still a valid protobuf duration.
MAX_SECONDS = 100 * 365 * 86_400.0
MAX_NAME_CHARS = 512
MAX_NODE_TYPES = 1000
MAX_RESOURCES = 256
MAX_LABELS = 256


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def without_nulls(value: object, kept: frozenset[str] = frozenset()) -> object:
    if isinstance(value, dict):
        return {key: each for key, each in value.items() if each is not None or key in kept}
    return value


def _printable(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("must be printable text on one line")
    if len(text) > MAX_NAME_CHARS:
        raise ValueError(f"must have at most {MAX_NAME_CHARS} characters")
    return text


_Numeric = BeforeValidator(_not_boolean)

Name = Annotated[str, AfterValidator(_printable)]
Integer = Annotated[int, _Numeric, Field(ge=-(2**62), le=2**62)]
Count = Annotated[int, _Numeric, Field(ge=0, le=2**62)]
Number = Annotated[float, _Numeric, Field(ge=0, allow_inf_nan=False)]
Amount = Annotated[float, _Numeric, Field(ge=0, le=MAX_AMOUNT, allow_inf_nan=False)]
Price = Annotated[float, _Numeric, Field(ge=0, le=10**9, allow_inf_nan=False)]
Seconds = Annotated[Number, AfterValidator(lambda seconds: min(seconds, MAX_SECONDS))]
Amounts = Annotated[dict[Name, Amount], Field(max_length=MAX_RESOURCES)]
Labels = Annotated[dict[Name, str], Field(max_length=MAX_LABELS)]


class ConfigSection(BaseModel):
    """A mapping in which a key with nothing after it counts as absent."""

    null_is_a_value: ClassVar[frozenset[str]] = frozenset()
    """The keys that are exempt from that."""

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, data: Any) -> Any:
        return without_nulls(data, cls.null_is_a_value)
