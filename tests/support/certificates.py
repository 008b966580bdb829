"""Fixtures for TLS certificates and the enrolment secret."""

import secrets
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa


def write_self_signed_certificate(path):
    """Write a certificate for 127.0.0.1 and its private key to one PEM file, and return `path`."""
    private_key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "127.0.0.1")])
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=private_key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=1),
    )
    alternative_names = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    certificate = builder.add_extension(alternative_names, critical=False).sign(private_key, hashes.SHA256())
    key_pem = private_key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM) + key_pem)
    return path


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """The path of a self-signed certificate for 127.0.0.1."""
    return write_self_signed_certificate(tmp_path_factory.mktemp("tls") / "localhost.pem")


@pytest.fixture
def enrol_secret(tmp_path):
    """The path of a valid enrolment secret."""
    path = tmp_path / "enrol.secret"
    path.touch(0o600)
    path.write_text(f"{secrets.token_hex(32)}\n")
    return path
