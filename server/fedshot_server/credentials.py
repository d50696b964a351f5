"""Tokens that name their holder, and the folder of credentials that an aggregator serves with."""

import hmac
import secrets
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from fedshot.errors import InputError
from fedshot.protocol.wire import Role, checked_id, token_claim
from fedshot.system.files import write_private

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
    from fedshot_server.certificates import write_certificates  # serving needs no `cryptography`

    folder = Path(folder)
    fleet_ids, own_ids = list(map(checked_id, fleet)), list(map(checked_id, workers))
    write_certificates(folder, hosts)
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


def _lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
