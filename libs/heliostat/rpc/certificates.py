"""A private CA, and the certificates that it signs for the chart's services and for a hub.

Only the CA's key is kept. Its certificate is made anew at each renewal, with the same name and key,
so pods that have the old files and pods that have the new ones trust each other.
"""

import ipaddress
import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from heliostat.errors import InvalidInputError

CA_KEY = "ca.key"
LIFETIME = timedelta(days=365)
CA_LIFETIME = 10 * LIFETIME
# For a machine whose clock is behind.
_BACKDATED = timedelta(hours=1)
_CA_NAME = "Heliostat CA"
_DNS_NAME = re.compile(r"(?=.{1,254}$)(\*\.)?([\w-]{1,63}(\.|\Z))+", re.ASCII)
_PEM = serialization.Encoding.PEM

Files = Mapping[str, bytes]
"""By name, as in a Secret's data."""


def new_key() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def renewed(ca_key: bytes, hosts: Sequence[str] | None, now: datetime, stored: Files) -> Files:
    """New files, or none if `stored` will do. With no `hosts` they cannot be used to serve."""
    try:
        signer = _read_key(ca_key)
    except (ValueError, TypeError):
        raise InvalidInputError(
            f"the CA's {CA_KEY} is not an unencrypted PEM key of an elliptic curve; "
            "remove it to get a new CA"
        ) from None
    names = [_general_name(each) for each in hosts or ()]
    ca = _ca_certificate(signer, now)
    if _is_good(stored, ca, names, now):
        return {}
    key = new_key()
    usages = [ExtendedKeyUsageOID.CLIENT_AUTH, *[ExtendedKeyUsageOID.SERVER_AUTH] * bool(names)]
    builder = (
        _builder("Heliostat" if names else "Heliostat client", _read_key(key), now, LIFETIME)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )
    if names:
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
    return {
        "tls.crt": builder.sign(signer, hashes.SHA256()).public_bytes(_PEM),
        "tls.key": key,
        "ca.crt": ca.public_bytes(_PEM),
    }


def is_host(text: str) -> bool:
    """Whether a certificate can name it."""
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return bool(_DNS_NAME.fullmatch(text))
    return True


def _is_good(
    stored: Files, ca: x509.Certificate, names: Sequence[x509.GeneralName], now: datetime
) -> bool:
    try:
        certificate = x509.load_pem_x509_certificate(stored["tls.crt"])
        for issuer in (ca, x509.load_pem_x509_certificate(stored["ca.crt"])):
            certificate.verify_directly_issued_by(issuer)
        has_its_key = _read_key(stored["tls.key"]).public_key() == certificate.public_key()
    except (KeyError, ValueError, TypeError, InvalidSignature):
        return False
    stored_names = {
        name
        for each in certificate.extensions
        if isinstance(each.value, x509.SubjectAlternativeName)
        for name in each.value
    }
    is_young = now < certificate.not_valid_after_utc - LIFETIME / 2
    return has_its_key and is_young and stored_names == set(names)


def _ca_certificate(key: ec.EllipticCurvePrivateKey, now: datetime) -> x509.Certificate:
    only_signs_certificates = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        _builder(_CA_NAME, key, now, CA_LIFETIME)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(only_signs_certificates, critical=True)
        .sign(key, hashes.SHA256())
    )


def _builder(
    subject: str, key: ec.EllipticCurvePrivateKey, now: datetime, lifetime: timedelta
) -> x509.CertificateBuilder:
    return x509.CertificateBuilder(
        issuer_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, _CA_NAME)]),
        subject_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _BACKDATED,
        not_valid_after=now + lifetime,
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _read_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem, password=None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise TypeError
    return key


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not is_host(host):
            raise InvalidInputError(
                f"a certificate cannot name {host!r}; give a DNS name or an IP, with no port"
            ) from None
        return x509.DNSName(host)
