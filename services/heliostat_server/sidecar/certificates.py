"""The names in a certificate, for dialling a server in this pod that presents it."""

import contextlib
import ssl

from heliostat.errors import InvalidInputError


def names_in(certificate: str, key: str, ca: str) -> list[str]:
    """Its DNS names and IP addresses.

    `ssl` decodes only a certificate that a peer has presented, hence the handshake in memory.
    """
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    dialling = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    dialling.check_hostname = False
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    try:
        serving.load_cert_chain(certificate, key, password="")
        dialling.load_verify_locations(ca)
        client = dialling.wrap_bio(down, up)
        server = serving.wrap_bio(up, down, server_side=True)
        for side in (client, server) * 3:
            with contextlib.suppress(ssl.SSLWantReadError):
                side.do_handshake()
    except OSError as error:
        raise InvalidInputError(
            f"cannot use the certificate {certificate} with {key} and {ca}: {error}"
        ) from error
    entries = (client.getpeercert() or {}).get("subjectAltName", ())
    return [str(entry[1]) for entry in entries if entry[0] in ("DNS", "IP Address")]
