"""Fills the chart's empty Secrets, and leaves alone whatever is there and still good."""

import base64
import functools
import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime

import lightkube
import tenacity
from lightkube.resources.core_v1 import ConfigMap, Secret
from lightkube.types import PatchType

from heliostat.errors import NotFoundError, StaleError
from heliostat.kubernetes.client import connect, translated
from heliostat.rpc.auth import check_ca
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


async def publish_ca(namespace: str, secret_name: str, name: str, key: str) -> None:
    """Copies the CA's certificate, which is no secret, from a Secret to a ConfigMap."""
    source = f"the Secret {namespace}/{secret_name}"
    async with connect() as client:
        with translated(f"read {source}"):
            secret = await client.get(Secret, secret_name, namespace=namespace)
        if not (pem := base64.b64decode((secret.data or {}).get("ca.crt", ""))):
            raise NotFoundError(f"{source} has no ca.crt")
        check_ca(pem, f"ca.crt in {source}")
        text = pem.decode(errors="replace")
        with translated(f"fill the ConfigMap {namespace}/{name}"):
            stored = (await client.get(ConfigMap, name, namespace=namespace)).data or {}
            if is_changed := stored.get(key) != text:
                patch = {"data": {key: text}}
                await client.patch(
                    ConfigMap, name, patch, namespace=namespace, patch_type=PatchType.MERGE
                )
    print(f"{name}: wrote {key}" if is_changed else f"{name}: up to date")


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
