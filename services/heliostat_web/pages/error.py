"""The page that says why another cannot be shown."""

from starlette.requests import Request
from starlette.responses import Response

from heliostat import errors
from heliostat_web.rendering import render

_KINDS = (
    (errors.NotFoundError, 404, "Not found"),
    (errors.InvalidInputError, 400, "This link does not work"),
    (errors.PermissionDeniedError, 403, "Your token may not read this"),
    (errors.UnauthenticatedError, 401, "You are not signed in"),
    (errors.UnavailableError, 503, "No answer from Heliostat"),
    (errors.LimitExceededError, 503, "Heliostat is too busy"),
    (errors.HeliostatError, 502, "Heliostat cannot show this"),
)


def error_page(request: Request, error: Exception) -> Response:
    status, title = next(each[1:] for each in _KINDS if isinstance(error, each[0]))
    return render(request, "error.html", status, title=title, problem=str(error), status=status)
