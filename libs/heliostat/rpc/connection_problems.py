"""The part of gRPC's long account of a failed connection that a person can act on."""

from collections.abc import Mapping
from enum import Enum

_GENERAL_ADVICE = "do both sides have the same TLS settings? is the server at its connection limit?"


class Mismatch(Enum):
    WANTS_TLS = "it hung up, as a server with TLS does on a client without TLS"
    HAS_NO_TLS = "it does not use TLS"
    UNKNOWN_CA = "its certificate is from a CA that is not trusted here"
    WRONG_NAME = "its certificate does not name this host"
    EXPIRED = "its certificate, or its CA's, has expired"
    NOT_YET_VALID = "its certificate is not valid yet, by this machine's clock"


# The first that is found counts. Releases of gRPC word some of them differently.
_SIGNS = {
    "WRONG_VERSION_NUMBER": Mismatch.HAS_NO_TLS,
    "certificate has expired": Mismatch.EXPIRED,
    "not yet valid": Mismatch.NOT_YET_VALID,
    "CERTIFICATE_VERIFY_FAILED": Mismatch.UNKNOWN_CA,
    "Hostname Verification": Mismatch.WRONG_NAME,
    "is not in peer certificate": Mismatch.WRONG_NAME,
}
_HANG_UPS = ("Socket closed", "Connection reset", "Broken pipe", "End of TCP stream")


def connection_problem(details: str, *, uses_tls: bool, advice: Mapping[Mismatch, str]) -> str:
    if "Connection refused" in details:
        return "connection refused"
    mismatch = next((each for sign, each in _SIGNS.items() if sign in details), None)
    if not uses_tls and any(sign in details for sign in _HANG_UPS):
        mismatch = Mismatch.WANTS_TLS
    if mismatch is None:
        return f"{details.rpartition('last error: ')[2]} ({_GENERAL_ADVICE})"
    return f"{mismatch.value} ({advice.get(mismatch, _GENERAL_ADVICE)})"
