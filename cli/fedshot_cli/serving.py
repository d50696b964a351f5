"""The commands that set up and run an aggregator: `serve`, `plan` and `credentials`."""

import gc
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from fedshot.errors import InputError
from fedshot.system.address import DEFAULT_ADDRESS
from fedshot_cli.options import Json, Settings, StudyFile
from fedshot_cli.output import note, print_json, refuse_overwrite, show_result

if TYPE_CHECKING:
    from fedshot_server import ServerCredentials


def serve(
    study: Annotated[Path, Argument(metavar="STUDY", help="A study file, or a plan file (*.json).")],
    listen: Annotated[
        str, Option(metavar="HOST:PORT", envvar="FEDSHOT_LISTEN", help="Port 0 takes a free one.")
    ] = DEFAULT_ADDRESS,
    state: Annotated[
        str | None,
        Option(
            metavar="PATH_OR_URL",
            envvar="FEDSHOT_STATE",
            help="A SQLite file or a postgresql:// URL. The default is STUDY with .db as its suffix.",
        ),
    ] = None,
    credentials: Annotated[
        Path | None,
        Option(metavar="DIR", envvar="FEDSHOT_CREDENTIALS", help="As `fedshot credentials` wrote it."),
    ] = None,
    cert: Annotated[
        Path | None, Option(metavar="FILE", envvar="FEDSHOT_CERT", help="A certificate of your own.")
    ] = None,
    key: Annotated[Path | None, Option(metavar="FILE", envvar="FEDSHOT_KEY", help="Its private key.")] = None,
    token_key_file: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            envvar="FEDSHOT_TOKEN_KEY_FILE",
            help="The key that signs tokens. Or put it in FEDSHOT_TOKEN_KEY.",
        ),
    ] = None,
    metrics: Annotated[
        str | None, Option(metavar="HOST:PORT", envvar="FEDSHOT_METRICS", help="Serve Prometheus metrics.")
    ] = None,
    log: Annotated[Literal["text", "json"], Option(envvar="FEDSHOT_LOG", help="The log's format.")] = "text",
    exit_on_close: Annotated[
        bool, Option("--exit-on-close", help="Once the study closes, print its result and exit.")
    ] = False,
    linger: Annotated[
        float, Option(metavar="SECONDS", min=0, help="Before that exit, answer retries for this long.")
    ] = 3.0,
    force: Annotated[bool, Option("--force", help="Serve although the deadline has passed.")] = False,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Run the aggregator. Starting again with the same state resumes."""
    stops: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, frame: stops.append(number))

    from fedshot.study.file import parse_settings
    from fedshot_server import Aggregator, load_plan

    _allow_many_connections()
    with Aggregator(
        load_plan(study, parse_settings(settings)),
        state or study.with_suffix(".db"),
        listen,
        credentials=_server_credentials(credentials, cert, key, token_key_file),
        metrics=metrics,
        log=log,
        force=force,
    ) as aggregator:
        gc.freeze()  # or each full collection would walk every imported library
        exit_time = None
        while not stops and (exit_time is None or time.monotonic() < exit_time):
            if exit_on_close and exit_time is None and aggregator.wait_until_closed(0):
                show_result(aggregator.result(), as_json=as_json)
                exit_time = time.monotonic() + linger
            time.sleep(0.1)


def plan(
    study: StudyFile,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where to write it.")] = Path(
        "plan.json"
    ),
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Write a study's plan to a file, for workers that cannot ask for it."""
    from fedshot.methods import build_estimator
    from fedshot.study.file import parse_settings
    from fedshot_server import load_plan
    from fedshot_worker.fleet import require_only_plan

    first = require_only_plan(load_plan(study, parse_settings(settings)))
    refuse_overwrite("study", study, output)
    output.write_bytes(first.data)
    bits, fingerprint = build_estimator(first).layout.bits, f"{first.fingerprint:016x}"
    if as_json:
        print_json(
            {"plan": str(output), "fingerprint": fingerprint, "method": first.method, "bits": first.bits}
            | {"max_payload_bits": bits}
        )
    else:
        note(f"Wrote {output}: {first.method}, signals of {bits} bits, fingerprint {fingerprint}")


def credentials(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write them. A second run adds to it.")],
    host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A name or address of the aggregator. Repeatable.")
    ] = None,
    worker: Annotated[
        list[str] | None,
        Option(metavar="ID", help="Also write this worker's token to its own file. Repeatable."),
    ] = None,
    workers: Annotated[
        int, Option(metavar="N", min=0, max=10**7, help="Tokens for the ids 1 to N, which are row numbers.")
    ] = 0,
    ids: Annotated[Path | None, Option(metavar="FILE", help="Tokens for these ids, one a line.")] = None,
    as_json: Json = False,
) -> None:
    """Make a private authority, the aggregator's certificate, and tokens."""
    from fedshot_server import make_credentials

    listed = ids.read_text("utf-8-sig", "surrogateescape").splitlines() if ids else []
    fleet = [*map(str, range(1, workers + 1)), *filter(None, map(str.strip, listed))]
    files = make_credentials(folder, hosts=host or (), fleet=fleet, workers=worker or ())
    if as_json:
        print_json({"folder": str(folder), "files": {str(path): holder for path, holder in files.items()}})
    else:
        for path, holder in files.items():
            print(f"{path}: for {holder}")


def _server_credentials(
    folder: Path | None, cert: Path | None, key: Path | None, token_key_file: Path | None
) -> "ServerCredentials | None":
    from fedshot_server import ServerCredentials, TokenKey

    secret = os.environ.get("FEDSHOT_TOKEN_KEY", "").strip().encode()
    if folder:
        cert, key = cert or folder / "server.pem", key or folder / "server.key"
        token_key_file = token_key_file or (None if secret else folder / "token.key")
    token_key = TokenKey.read(token_key_file) if token_key_file else TokenKey(secret) if secret else None
    if cert and key and token_key:
        return ServerCredentials(cert, key, token_key)
    if cert or key or token_key:
        raise InputError(
            "give all of --cert, --key and --token-key-file, or --credentials for those left out"
        )
    return None


def _allow_many_connections() -> None:
    """Each connected worker takes a descriptor, and the usual soft limit is 1,024."""
    if os.name == "posix":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in (1 << 16, 10_240):  # older macOS refuses more than the second, whatever its hard limit
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, wanted)), hard))
                return
