"""The certificates that `heliostat fill-secrets` makes. The chart's tests run the command."""

import ipaddress
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID

from heliostat.errors import InvalidInputError
from heliostat.rpc.certificates import new_key, renewed
from tests.cli.processes import heliostat

NOW = datetime(2030, 1, 1, tzinfo=UTC)
HOSTS = ["127.0.0.1", "heliostat-state"]
CA_KEY = new_key()
MADE = renewed(CA_KEY, HOSTS, NOW, {})


def certificate(files, name="tls.crt"):
    return x509.load_pem_x509_certificate(files[name])


def test_certificate_is_renewed_with_half_a_year_left_and_both_trust_each_other():
    assert renewed(CA_KEY, HOSTS, NOW + timedelta(days=182), MADE) == {}
    later = renewed(CA_KEY, HOSTS, NOW + timedelta(days=183), MADE)
    assert certificate(later).not_valid_after_utc == NOW + timedelta(days=183 + 365)
    assert later["tls.key"] != MADE["tls.key"]
    certificate(later).verify_directly_issued_by(certificate(MADE, "ca.crt"))
    certificate(MADE).verify_directly_issued_by(certificate(later, "ca.crt"))


@pytest.mark.parametrize(
    ("ca_key", "hosts", "damage"),
    [
        (new_key(), HOSTS, {}),
        (CA_KEY, [*HOSTS, "another"], {}),
        (CA_KEY, HOSTS, {"tls.key": new_key()}),
        (CA_KEY, HOSTS, {"ca.crt": b""}),
    ],
    ids=["new CA", "new host", "wrong key", "no CA certificate"],
)
def test_certificate_that_no_longer_fits_is_replaced(ca_key, hosts, damage):
    assert renewed(ca_key, hosts, NOW, MADE | damage).keys() == MADE.keys()


def test_clients_certificate_cannot_pass_for_a_service():
    client = certificate(renewed(CA_KEY, None, NOW, {})).extensions
    usages = client.get_extension_for_class(x509.ExtendedKeyUsage).value
    assert list(usages) == [ExtendedKeyUsageOID.CLIENT_AUTH]
    names = certificate(MADE).extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert names.get_values_for_type(x509.IPAddress) == [ipaddress.ip_address("127.0.0.1")]


def test_damaged_ca_key_is_not_replaced_without_being_asked():
    with pytest.raises(InvalidInputError, match="remove it to get a new CA"):
        renewed(b"not a key", HOSTS, NOW, MADE)


@pytest.mark.parametrize("flags", ["--token=a", "--tls=a --host=b", "--ca=a --tls=b"])
def test_flags_that_do_not_go_together_are_refused(flags):
    done = heliostat("fill-secrets", "--namespace=n", *flags.split())
    assert (done.returncode, done.stderr.startswith("heliostat: --")) == (2, True)
