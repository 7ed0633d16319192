"""Fills the chart's empty Secrets, and leaves alone whatever is there and still good."""

import base64
import functools
import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime

import lightkube
import tenacity
from lightkube.resources.core_v1 import Secret
from lightkube.types import PatchType

from heliostat.errors import StaleError
from heliostat.kubernetes.client import connect, translated
from heliostat.rpc.certificates import CA_KEY, Files, new_key, renewed


async def fill(
    namespace: str,
    tokens: Sequence[tuple[str, str]],
    ca: str | None,
    certificates: Mapping[str, Sequence[str] | None],
) -> None:
    """`certificates` gives each Secret's host names, or None for a client's certificate."""
    async with connect() as client:
        update = functools.partial(_update, client, namespace)
        for name, key in tokens:
            await update(name, _unless_present(key, secrets.token_hex(32).encode()))
        if ca is not None:
            ca_key = (await update(ca, _unless_present(CA_KEY, new_key())))[CA_KEY]
            for name, hosts in certificates.items():
                await update(name, functools.partial(renewed, ca_key, hosts, datetime.now(UTC)))


def _unless_present(key: str, value: bytes) -> Callable[[Files], Files]:
    return lambda stored: {} if stored.get(key) else {key: value}


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(StaleError),
    stop=tenacity.stop_after_attempt(5),
    reraise=True,
)
async def _update(
    client: lightkube.AsyncClient, namespace: str, name: str, changes: Callable[[Files], Files]
) -> Files:
    """Returns what the Secret then holds. If another run writes first, its values are kept."""
    with translated(f"fill the Secret {namespace}/{name}"):
        secret = await client.get(Secret, name, namespace=namespace)
        stored = {key: base64.b64decode(text) for key, text in (secret.data or {}).items()}
        if changed := changes(stored):
            patch = {
                "metadata": {
                    "resourceVersion": secret.metadata and secret.metadata.resourceVersion
                },
                "data": {key: base64.b64encode(value).decode() for key, value in changed.items()},
            }
            await client.patch(Secret, name, patch, namespace=namespace, patch_type=PatchType.MERGE)
    print(f"{name}: wrote {', '.join(changed)}" if changed else f"{name}: up to date")
    return {**stored, **changed}
