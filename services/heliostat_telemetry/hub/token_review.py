"""What the hub asks the Kubernetes API server about a sender's token."""

import lightkube
from lightkube.models.authentication_v1 import TokenReviewSpec
from lightkube.resources.authentication_v1 import TokenReview

from heliostat.errors import HeliostatError, UnauthenticatedError, UnavailableError
from heliostat.kubernetes.client import get_path, translated
from heliostat.kubernetes.service_account import namespace_of
from heliostat.rpc.hub_connection import HUB_AUDIENCE
from heliostat_telemetry.hub.grant import Grant


class TokenReviewer:
    def __init__(self, client: lightkube.AsyncClient) -> None:
        self._client = client

    async def review(self, token: str) -> Grant:
        """Raises `UnauthenticatedError` for a bad token, and `UnavailableError` for no verdict."""
        request = TokenReview(spec=TokenReviewSpec(token=token, audiences=[HUB_AUDIENCE]))
        try:
            with translated("create a TokenReview"):
                status = (await self._client.create(request)).status
        except HeliostatError as error:
            # A 401 or a 403 is about the hub's own account, and says nothing of the sender's.
            raise UnavailableError(f"service account tokens cannot be checked: {error}") from error
        if not (status and status.authenticated):
            cause = f": {status.error}" if status and status.error else ""
            raise UnauthenticatedError(f"Kubernetes refuses this service account token{cause}")
        # An authenticator that knows nothing of audiences accepts the token and names none.
        if HUB_AUDIENCE not in (status.audiences or ()):
            raise UnauthenticatedError(f"Kubernetes does not confirm the audience {HUB_AUDIENCE}")
        user = (status.user and status.user.username) or ""
        if (namespace := namespace_of(user)) is None:
            raise UnauthenticatedError("Kubernetes says that this token is no service account's")
        return Grant(user, writes=frozenset([namespace]))

    async def signing_keys(self) -> bytes:
        with translated("read the API server's public keys at /openid/v1/jwks"):
            return await get_path(self._client, "/openid/v1/jwks")

    async def close(self) -> None:
        await self._client.close()
