"""HOST:PORT, as both ends and the command line write it."""

import ipaddress
from dataclasses import dataclass

from fedshot.errors import InputError

DEFAULT_ADDRESS = "127.0.0.1:50051"


@dataclass(frozen=True)
class Address:
    host: str  # an IPv6 address keeps its brackets
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
            raise InputError(f"bad address {text!r}: write HOST:PORT, such as {DEFAULT_ADDRESS}")
        return cls(host, int(port))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host == "localhost"
