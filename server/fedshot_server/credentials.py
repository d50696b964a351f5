"""A private certificate authority, the aggregator's certificate, and tokens that name their holder."""

import hmac
import ipaddress
import secrets
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import quote

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedshot.errors import InputError
from fedshot.files import write_private
from fedshot.wire import Role, checked_id, token_claim

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
AUTHORITY_DAYS = 3650
SERVER_DAYS = 825  # the longest that Apple's systems accept
SHORTEST_KEY = 32


@dataclass(frozen=True)
class TokenKey:
    """Signs and checks tokens, so that the aggregator needs no list of workers."""

    secret: bytes = field(repr=False)

    def __post_init__(self) -> None:
        if len(self.secret) < SHORTEST_KEY:
            raise InputError(f"the token key must have at least {SHORTEST_KEY} characters")

    @classmethod
    def read(cls, path: str | Path) -> "TokenKey":
        return cls(Path(path).read_bytes().strip())

    def issue(self, role: Role, worker: str | bytes | None = None) -> str:
        claim = token_claim(role, b"" if worker is None else checked_id(worker))
        return f"{claim}.{self._signature(claim)}"

    def verified_claim(self, token: str) -> str | None:
        claim, _, signature = token.rpartition(".")
        return claim if token.isascii() and hmac.compare_digest(signature, self._signature(claim)) else None

    def _signature(self, claim: str) -> str:
        return hmac.digest(self.secret, claim.encode(), "sha256")[:16].hex()


@dataclass(frozen=True)
class ServerCredentials:
    certificate: Path  # PEM, followed by any intermediate certificates
    key: Path
    token_key: TokenKey

    @classmethod
    def from_folder(cls, folder: str | Path) -> "ServerCredentials":
        """From a folder that `make_credentials` wrote."""
        folder = Path(folder)
        return cls(folder / "server.pem", folder / "server.key", TokenKey.read(folder / "token.key"))

    def key_pair(self) -> tuple[bytes, bytes]:
        """The key and the certificate. Checked here, since gRPC would only say that it cannot listen."""
        pair = self.key.read_bytes(), self.certificate.read_bytes()
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate, self.key, password="")
        except ssl.SSLError:
            raise InputError(
                f"{self.certificate} and {self.key} are not a PEM certificate and its key"
            ) from None
        return pair


def make_credentials(
    folder: str | Path, *, hosts: Iterable[str] = (), fleet: Iterable[str] = (), workers: Iterable[str] = ()
) -> dict[Path, str]:
    """Write credentials for an aggregator that is reached at `hosts`. Returns who needs each file.

    The tokens of the ids in `fleet` share one file; each of `workers` gets its own. A second run keeps the
    keys, so that what was handed out stays valid. It renews the certificate, and adds to its hosts and to the
    fleet.
    """
    folder = Path(folder)
    names = [_general_name(host) for host in (*hosts, *LOOPBACK_NAMES)]
    fleet_ids, own_ids = list(map(checked_id, fleet)), list(map(checked_id, workers))
    _write_certificates(folder, names)
    if not (folder / "token.key").exists():
        write_private(folder / "token.key", _lines([secrets.token_hex(32)]))
    holders = {
        folder / "ca.pem": "everyone (--ca)",
        folder / "ca.key": "renewing the certificate; no running program needs it",
        **{folder / name: "the aggregator" for name in ("server.pem", "server.key", "token.key")},
    }

    def write_tokens(name: str, holder: str, tokens: Iterable[str]) -> None:
        write_private(folder / name, _lines(tokens))
        holders[folder / name] = f"{holder} (--token-file)"

    key = TokenKey.read(folder / "token.key")
    write_tokens("operator.token", "the operator", [key.issue("operator")])
    write_tokens("relay.token", "relays, which may speak for any id", [key.issue("relay")])
    if fleet_ids:
        earlier = (folder / "fleet.token").read_text().split() if (folder / "fleet.token").exists() else []
        tokens = dict.fromkeys(
            [*filter(key.verified_claim, earlier), *(key.issue("worker", w) for w in fleet_ids)]
        )
        write_tokens("fleet.token", f"a fleet of {len(tokens):,} workers, a line each", tokens)
    for worker in own_ids:
        name = f"worker-{quote(worker, safe='')}.token"
        write_tokens(name, f"worker {worker.decode()!r}", [key.issue("worker", worker)])
    return holders


def _write_certificates(folder: Path, names: list[x509.GeneralName]) -> None:
    authority_file, server_file = folder / "ca.pem", folder / "server.pem"
    if not (folder / "ca.key").exists() and (authority_file.exists() or server_file.exists()):
        raise InputError(
            f"{folder} holds certificates without the ca.key that signed them; use another folder"
        )
    authority_key, server_key = _private_key(folder / "ca.key"), _private_key(folder / "server.key")
    authority_id = x509.SubjectKeyIdentifier.from_public_key(authority_key.public_key())

    def sign(path: Path, builder: x509.CertificateBuilder, days: int) -> None:
        now = datetime.now(UTC)
        certificate = (
            builder.issuer_name(_name("fedshot CA"))
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))  # devices' clocks drift
            .not_valid_after(now + timedelta(days=days))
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


def _lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
