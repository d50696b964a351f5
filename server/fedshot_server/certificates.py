"""A private certificate authority, and the aggregator's certificate."""

import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedshot.errors import InputError
from fedshot.system.files import write_private

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
AUTHORITY_DAYS = 3650
SERVER_DAYS = 825  # the longest that Apple's systems accept


def write_certificates(folder: Path, hosts: Iterable[str]) -> None:
    """Keys and the authority are made once. The certificate is renewed, and keeps its earlier hosts."""
    names = [_general_name(host) for host in (*hosts, *LOOPBACK_NAMES)]
    authority_file, server_file = folder / "ca.pem", folder / "server.pem"
    if not (folder / "ca.key").exists() and (authority_file.exists() or server_file.exists()):
        raise InputError(
            f"{folder} holds certificates without the ca.key that signed them; use another folder"
        )
    authority_key, server_key = _private_key(folder / "ca.key"), _private_key(folder / "server.key")
    authority_id = x509.SubjectKeyIdentifier.from_public_key(authority_key.public_key())

    def sign(path: Path, builder: x509.CertificateBuilder, days: int) -> None:
        start = datetime.now(UTC) - timedelta(days=1)  # devices' clocks drift
        certificate = (
            builder.issuer_name(_name("fedshot CA"))
            .serial_number(x509.random_serial_number())
            .not_valid_before(start)
            .not_valid_after(start + timedelta(days=days, seconds=-1))  # that last second counts too
            .sign(authority_key, hashes.SHA256())
        )
        write_private(path, certificate.public_bytes(serialization.Encoding.PEM))
        path.chmod(0o644)

    if not authority_file.exists():
        signs_certificates = x509.KeyUsage(
            False,
            False,
            False,
            False,
            False,
            key_cert_sign=True,
            crl_sign=True,
            encipher_only=False,
            decipher_only=False,
        )
        authority = (
            x509.CertificateBuilder(subject_name=_name("fedshot CA"), public_key=authority_key.public_key())
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(signs_certificates, critical=True)
            .add_extension(authority_id, critical=False)
        )
        sign(authority_file, authority, AUTHORITY_DAYS)
    if server_file.exists():
        extensions = x509.load_pem_x509_certificate(server_file.read_bytes()).extensions
        names = [*names, *extensions.get_extension_for_class(x509.SubjectAlternativeName).value]
    server = (
        x509.CertificateBuilder(subject_name=_name("fedshot"), public_key=server_key.public_key())
        .add_extension(x509.SubjectAlternativeName(dict.fromkeys(names)), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(authority_id), False)
    )
    sign(server_file, server, SERVER_DAYS)


def _private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    if not path.exists():
        pem = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        write_private(path, pem)
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{path} is not a key that `fedshot credentials` made; use another folder")
    return key


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if not host or not host.isascii() or set(host) & set(":/ ,"):
            raise InputError(f"bad host {host!r}: give one name or IP address, without a port") from None
        return x509.DNSName(host)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])
