"""The options of every command that calls an aggregator."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fedshot.system.address import DEFAULT_ADDRESS

if TYPE_CHECKING:
    from fedshot_worker import Endpoint

# gRPC's own log would add lines to a command's one line of error. It reads this when it is imported.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

Server = Annotated[
    str, Option("--server", metavar="HOST:PORT", envvar="FEDSHOT_SERVER", help="The aggregator.")
]
Ca = Annotated[
    Path | None,
    Option("--ca", metavar="FILE", envvar="FEDSHOT_CA", help="The authority that signed its certificate."),
]
TokenFile = Annotated[
    Path | None,
    Option(
        "--token-file",
        metavar="FILE",
        envvar="FEDSHOT_TOKEN_FILE",
        help="Tokens, one a line. Or put one in FEDSHOT_TOKEN.",
    ),
]
ServerName = Annotated[
    str | None,
    Option(
        "--server-name",
        metavar="NAME",
        envvar="FEDSHOT_SERVER_NAME",
        help="The name in its certificate, if that is not HOST.",
    ),
]
Timeout = Annotated[
    float,
    Option(
        "--timeout",
        metavar="SECONDS",
        envvar="FEDSHOT_TIMEOUT",
        min=0,
        help="How long to keep trying while it cannot be reached; inf never gives up.",
    ),
]


@dataclass(frozen=True)
class Connection:
    """For a call that needs no token."""

    server: Server = DEFAULT_ADDRESS
    ca: Ca = None
    server_name: ServerName = None
    timeout: Timeout = 1.0

    def tokens(self) -> list[str]:
        return []

    def endpoint(self) -> "Endpoint":
        from fedshot_worker import Endpoint

        return Endpoint(self.server, self.ca, self.tokens(), self.server_name, self.timeout)


@dataclass(frozen=True)
class OperatorConnection(Connection):
    timeout: Timeout = 5.0
    token_file: TokenFile = None

    def tokens(self) -> list[str]:
        if self.token_file:
            return self.token_file.read_text("utf-8-sig", "replace").split()
        return os.environ.get("FEDSHOT_TOKEN", "").split()


@dataclass(frozen=True)
class WorkerConnection(OperatorConnection):
    timeout: Timeout = 30.0  # a worker may start before its aggregator
