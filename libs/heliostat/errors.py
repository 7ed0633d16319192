"""The failures that callers act on.

Each class stands for one gRPC status code (`heliostat.rpc.errors` holds the table), so an error
keeps its meaning across services. Messages are for the operator: they name the cause.
"""


class HeliostatError(Exception):
    """A failure whose message is fit to show without a traceback."""


class InvalidInputError(HeliostatError):
    """A file, flag or request is wrong, whatever state the cluster is in."""


class NotFoundError(HeliostatError):
    """The named thing does not exist."""


class AlreadyExistsError(HeliostatError):
    """The name is taken."""


class StaleError(HeliostatError):
    """The request was built on something that has since changed. Read again and retry."""


class RefusedError(HeliostatError):
    """The request is well formed, but carrying it out now would break a rule."""


class LimitExceededError(HeliostatError):
    """A stated limit on size or count, or a provider's quota, has been reached."""


class UnauthenticatedError(HeliostatError):
    """Credentials are missing or wrong."""


class PermissionDeniedError(HeliostatError):
    """The credentials are sound, but do not allow this."""


class UnsupportedError(HeliostatError):
    """The other side does not offer this call."""


class UnavailableError(HeliostatError):
    """The other side cannot be reached. The call may or may not have taken effect."""


class TimedOutError(UnavailableError):
    """No answer came before the deadline. The call may or may not have taken effect."""
