"""Where an aggregator is, and how to be let in."""

import ipaddress
import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import grpc

from fedshot.errors import InputError
from fedshot.protocol.wire import CHANNEL_OPTIONS, Role, token_claim
from fedshot.system.address import DEFAULT_ADDRESS, Address

TOKEN = re.compile(r"(worker|relay|operator)\.[\w-]*\.[0-9a-f]+", re.ASCII)
LONGEST_CONNECT = 20.0
PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")  # those that gRPC obeys

Metadata = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Endpoint:
    """Calls use TLS, unless the address is on loopback and there is neither a `ca` nor a token."""

    address: str = DEFAULT_ADDRESS
    ca: str | Path | None = None  # whom to trust, in place of the public authorities
    tokens: Sequence[str] = field(default=(), repr=False)  # each call takes the one that fits it
    server_name: str | None = None  # to expect in the certificate, where it is not the address's host
    timeout: float = 30.0  # seconds to keep trying while the aggregator cannot be reached

    def __post_init__(self) -> None:
        Address.parse(self.address)
        if not self.timeout >= 0:
            raise InputError("the timeout must be zero or more seconds")
        if not all(map(TOKEN.fullmatch, self.tokens)):
            raise InputError("a token is not in the form that `fedshot credentials` writes")

    @property
    def uses_tls(self) -> bool:
        return bool(self.ca or self.tokens or self.server_name) or not Address.parse(self.address).is_loopback

    def open_channel(self) -> grpc.Channel:
        options: list[tuple[str, int | str]] = [
            *CHANNEL_OPTIONS,
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1_000),
            # Despite its name, this is how long an attempt to connect may take.
            ("grpc.min_reconnect_backoff_ms", round(1000 * min(max(self.timeout, 1), LONGEST_CONNECT))),
            ("grpc.keepalive_time_ms", 20_000),  # during a call only
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.use_local_subchannel_pool", 1),
        ]
        if any(map(os.environ.get, PROXY_VARIABLES)) and self._is_this_machine:
            options.append(("grpc.enable_http_proxy", 0))
        target = f"dns:///{self.address}"  # so that no host is taken for a scheme, such as unix:
        if not self.uses_tls:
            return grpc.insecure_channel(target, options)
        if self.server_name:
            options.append(("grpc.ssl_target_name_override", self.server_name))
        roots = Path(self.ca).read_bytes() if self.ca else None
        if roots is not None and b"-----BEGIN CERTIFICATE-----" not in roots:
            raise InputError(f"{self.ca} is not a PEM certificate")
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(roots), options)

    def metadata(self, role: Role, worker: bytes = b"") -> Metadata:
        """With the token for this role, or else one for the aggregator to judge."""
        if not self.tokens:
            return ()
        token = self._by_claim.get(token_claim(role, worker)) or self._by_claim.get(token_claim("relay"))
        if token is None and worker and len(self.tokens) > 1:
            raise InputError(f"there is no token for worker {worker.decode()!r}")
        return (("authorization", f"Bearer {token or self.tokens[0]}"),)

    @cached_property
    def _is_this_machine(self) -> bool:
        """By any name or notation. A proxy would take such an address to mean itself."""
        host = Address.parse(self.address).host.strip("[]")
        if host.lower().rstrip(".").rpartition(".")[2] == "localhost":  # gRPC knows these without asking
            return True
        try:
            found = [ipaddress.ip_address(info[4][0]) for info in socket.getaddrinfo(host, None)]
        except (OSError, ValueError):
            return False  # perhaps only the proxy can find it
        unmapped = [getattr(address, "ipv4_mapped", None) or address for address in found]
        return any(address.is_loopback or address.is_unspecified for address in unmapped)

    @cached_property
    def _by_claim(self) -> dict[str, str]:
        return {token.rpartition(".")[0]: token for token in self.tokens}


def as_endpoint(server: Endpoint | str) -> Endpoint:
    return Endpoint(server) if isinstance(server, str) else server
