"""What the status codes of Google's services mean to us."""

import grpc

from heliostat import errors
from heliostat.rpc.errors import error_of

SIGN_IN = (
    "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS to a "
    "service account's key file"
)

_Code = grpc.StatusCode
_BY_NUMBER = {code.value[0]: code for code in _Code}
# Vertex AI has no etags, so its ABORTED says that something else is under way.
_READ_AS = {_Code.ABORTED: _Code.FAILED_PRECONDITION, _Code.OUT_OF_RANGE: _Code.INVALID_ARGUMENT}
# gRPC reports a token that could not be renewed as UNAVAILABLE, with the cause in its text.
_RENEWAL_FAILED = "metadata from plugin failed"
_SIGNED_OUT = ("invalid_grant", "invalid_client", "unauthorized_client", "Reauthentication")


def call_error(service: str, code: grpc.StatusCode | None, words: str) -> errors.HeliostatError:
    """Only a code that rules out an effect gives anything but `UnavailableError`."""
    code = code or _Code.UNKNOWN
    signed_out = _RENEWAL_FAILED in words and any(sign in words for sign in _SIGNED_OUT)
    if code is _Code.UNAUTHENTICATED or signed_out:
        return errors.UnauthenticatedError(
            f"{service} did not accept the credentials ({words}): {SIGN_IN}"
        )
    if code is _Code.DEADLINE_EXCEEDED:
        return errors.TimedOutError(f"{service} did not answer in time: {words}")
    if code is _Code.UNAVAILABLE:
        return errors.UnavailableError(f"{service} is unavailable: {words}")
    error = _in_its_words(service, code, words)
    if type(error) is errors.HeliostatError:
        return errors.UnavailableError(f"{service} failed with {code.name}: {words}")
    return error


def status_error(number: int, words: str) -> errors.HeliostatError:
    """The `google.rpc.Status` of an operation or a resource that has failed."""
    return _in_its_words("Vertex AI", _BY_NUMBER.get(number, _Code.UNKNOWN), words)


def _in_its_words(service: str, code: grpc.StatusCode, words: str) -> errors.HeliostatError:
    return error_of(_READ_AS.get(code, code), f"{service}: {words or code.name}")
