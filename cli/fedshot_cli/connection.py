"""The options of every command that calls an aggregator."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from fedshot_worker import Endpoint

# gRPC's own log would add lines to a command's one line of error. It reads this when it is imported.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

WORKER_SECONDS = 30.0
OPERATOR_SECONDS = 5.0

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


def endpoint(
    server: str, ca: Path | None, token_file: Path | None, server_name: str | None, timeout: float
) -> "Endpoint":
    from fedshot_worker import Endpoint

    tokens = (
        token_file.read_text("utf-8-sig", "replace") if token_file else os.environ.get("FEDSHOT_TOKEN", "")
    )
    return Endpoint(server, ca, tokens.split(), server_name, timeout)
