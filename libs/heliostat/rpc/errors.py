"""The table between our errors and gRPC's status codes."""

import grpc

from heliostat import errors

# A subclass comes before its parent.
_CODES: dict[type[errors.HeliostatError], grpc.StatusCode] = {
    errors.InvalidInputError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.AlreadyExistsError: grpc.StatusCode.ALREADY_EXISTS,
    errors.StaleError: grpc.StatusCode.ABORTED,
    errors.RefusedError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.LimitExceededError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    errors.PermissionDeniedError: grpc.StatusCode.PERMISSION_DENIED,
    errors.UnsupportedError: grpc.StatusCode.UNIMPLEMENTED,
    errors.TimedOutError: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
}
_ERRORS = {code: kind for kind, code in _CODES.items()}


def code_of(error: errors.HeliostatError) -> grpc.StatusCode:
    matching = (code for kind, code in _CODES.items() if isinstance(error, kind))
    return next(matching, grpc.StatusCode.INTERNAL)


def error_of(code: grpc.StatusCode, message: str) -> errors.HeliostatError:
    return _ERRORS.get(code, errors.HeliostatError)(message)
