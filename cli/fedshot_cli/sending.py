"""The workers' commands: `send`, `fleet`, `encode` and `relay`."""

import atexit
import gc
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from fedshot.errors import InputError
from fedshot_cli.connection import WorkerConnection
from fedshot_cli.options import Data, Json
from fedshot_cli.output import note, print_json, progress, refuse_overwrite

if TYPE_CHECKING:
    from fedshot_worker import Fleet, Receipt

WORKERS_PER_PROCESS = 5_000  # fewer are sent before another process could start

Id = Annotated[str, Option("--id", metavar="ID", envvar="FEDSHOT_ID", help="This worker's id.")]
PLAN = Option("--plan", metavar="FILE", help="A plan file, in place of asking the aggregator for the plan.")
Outbox = Annotated[
    Path | None,
    Option(
        "--outbox",
        metavar="DIR",
        envvar="FEDSHOT_OUTBOX",
        help="Where signals are saved before they leave. The default is ~/.local/state/fedshot.",
    ),
]
MaxEpsilon = Annotated[
    float | None, Option(envvar="FEDSHOT_MAX_EPSILON", help="Refuse a plan with a larger epsilon, or none.")
]
MaxDelta = Annotated[float, Option(envvar="FEDSHOT_MAX_DELTA", help="With --max-epsilon, the largest delta.")]
IfChanged = Annotated[
    Literal["refuse", "keep", "replace"],
    Option(
        envvar="FEDSHOT_IF_CHANGED",
        help="If the rows have changed since a signal was saved: stop, send that one, or make a new one.",
    ),
]
Columns = Annotated[
    str | None,
    Option(
        "--allow-columns",
        metavar="A,B,...",
        envvar="FEDSHOT_ALLOW_COLUMNS",
        help="Refuse a plan that reads any other column.",
    ),
]


@dataclass(frozen=True)
class OwnerOptions:
    """What a worker's owner accepts, and where its signals are saved."""

    max_epsilon: MaxEpsilon = None
    max_delta: MaxDelta = 0.0
    columns: Columns = None
    outbox: Outbox = None
    if_changed: IfChanged = "refuse"

    def fleet(self, data: str, **choices: Any) -> "Fleet":
        from fedshot_worker import Consent, Fleet

        columns = None if self.columns is None else [column.strip() for column in self.columns.split(",")]
        consent = Consent(self.max_epsilon, self.max_delta, columns)
        return Fleet(data, consent=consent, outbox=self.outbox, if_changed=self.if_changed, **choices)


def send(
    data: Data,
    worker: Id,
    connection: WorkerConnection,
    owner: OwnerOptions,
    plan: Annotated[Path | None, PLAN] = None,
    as_json: Json = False,
) -> None:
    """Be one worker: send one signal, from all rows of DATA. Sending again is safe."""
    _start_lightly()
    one = owner.fleet(data, server=connection.endpoint(), worker=worker, plan=plan)
    receipt = one.send()
    _note_changes(receipt, one)
    receipt.raise_if_refused()
    note(one.note)
    _report(receipt, as_json, {"id": worker, **_facts(one)})


def fleet(
    data: Data,
    connection: WorkerConnection,
    owner: OwnerOptions,
    worker_column: Annotated[
        str | None,
        Option(
            metavar="C", help="The column of worker ids. The default is the study's, or else row numbers."
        ),
    ] = None,
    id_prefix: Annotated[
        str,
        Option(
            metavar="NAME",
            envvar="FEDSHOT_ID_PREFIX",
            help="Put NAME and a colon before each id, to tell this table's row numbers from another's.",
        ),
    ] = "",
    processes: Annotated[
        int | None, Option(metavar="P", help="How many to send from. The default suits the fleet's size.")
    ] = None,
    relay: Annotated[bool, Option("--relay", help="Send batches, as a gateway does.")] = False,
    part: Annotated[
        str,
        Option(metavar="I/N", envvar="FEDSHOT_PART", help="Send every Nth worker, from number I (0 to N-1)."),
    ] = "0/1",
    plan: Annotated[Path | None, PLAN] = None,
    as_json: Json = False,
) -> None:
    """Be many workers from one table, each with its own Submit. A rerun is a retry."""
    _collect_rarely()
    index, _, count = part.partition("/")
    if not (index.isdecimal() and count.isdecimal()):
        raise InputError(f"bad part {part!r}: write I/N, such as 0/4")
    workers = owner.fleet(
        data,
        server=connection.endpoint(),
        worker_column=worker_column,
        id_prefix=id_prefix,
        part=(int(index), int(count)),
        plan=plan,
    )
    note(workers.note)
    if processes is None:
        useful = min(len(workers) // WORKERS_PER_PROCESS, (os.cpu_count() or 1) // 2, 4)
        processes = 1 if relay else max(1, useful)
    with progress("Sending", len(workers)) as advance:
        receipt = workers.send(processes=processes, relay=relay, advance=advance)
    _note_changes(receipt, workers)
    _report(receipt, as_json, _facts(workers))
    receipt.raise_if_refused()


def encode(
    data: Data,
    worker: Id,
    plan: Annotated[Path, PLAN],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where to write the signal.")],
    owner: OwnerOptions,
    raw: Annotated[
        bool, Option("--raw", help="Write a radio frame: the payload, and 2 bytes that check it.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write one worker's signal to a file, for a link that is not gRPC."""
    _start_lightly()
    from fedshot.system.files import write_private
    from fedshot_worker.single import CHECK_BYTES

    refuse_overwrite("table", data, output)
    refuse_overwrite("plan", plan, output)
    one = owner.fleet(data, worker=worker, plan=plan)
    signal, receipt = one.signal()
    content = signal.frame if raw else signal.to_bytes()
    write_private(output, content)
    note(one.note)
    _note_changes(receipt, one)
    check_bits = 8 * CHECK_BYTES if raw else 32  # a file has a CRC-32
    if as_json:
        sizes = {"max_payload_bits": len(signal.payload), "check_bits": check_bits, "bytes": len(content)}
        changes = {"stale": receipt.stale, "replaced": receipt.replaced}
        print_json({"id": worker, "signal": str(output), **sizes, **changes, **_facts(one)})
    else:
        bits = f"{len(signal.payload)} payload bits and {check_bits} check bits"
        note(f"Wrote {output}: {bits} in {len(content)} bytes")
        note(f"Privacy: {one.privacy}")


def relay(
    files: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="Signal files from `fedshot encode`, or folders of them."),
    ],
    connection: WorkerConnection,
    frames: Annotated[
        Path | None,
        Option(
            metavar="PLAN", help="Each FILE, or - for standard input, has lines ID,HEX that answer this plan."
        ),
    ] = None,
    outbox: Outbox = None,
    as_json: Json = False,
) -> None:
    """Pass signal files or radio frames to the aggregator, in batches."""
    _start_lightly()
    import fedshot_worker
    from fedshot.protocol.plan import Plan

    target, receipt = connection.endpoint(), fedshot_worker.Receipt()
    with progress("Relaying", None) as advance:
        if frames is None:
            signals = fedshot_worker.read_signal_files(files)
            receipt = fedshot_worker.relay(signals, target, advance=advance)
            for refusal in receipt.refusals[1:]:  # the error names the first
                _show(refusal)
        else:
            plan = Plan.from_file(frames)
            for path in files:
                with open(sys.stdin.fileno() if str(path) == "-" else path, "rb", 0) as file:  # noqa: PTH123
                    receipt += fedshot_worker.relay_frames(
                        file,
                        plan,
                        target,
                        outbox=outbox,
                        advance=advance,
                        show=_show,
                    )
    _report(receipt, as_json, {})
    receipt.raise_if_refused()


def _start_lightly() -> None:
    """Before numpy and Arrow load: their thread and memory pools would cost a small worker a fifth more."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    _collect_rarely()


def _collect_rarely() -> None:
    """Imports make many objects and no garbage. Searching them takes a tenth of a small worker's time."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # spares the last search, as the process ends


def _facts(workers: "Fleet") -> dict[str, Any]:
    return {
        "method": workers.plan.method,
        "bits": workers.plan.bits,
        "dropped_rows": workers.dropped_rows,
        "privacy": workers.privacy,
    }


def _show(news: object) -> None:
    note(str(news))


def _note_changes(receipt: "Receipt", workers: "Fleet") -> None:
    if receipt.stale:
        note(f"Rows have changed since {receipt.stale:,} signal(s) were saved. The saved ones stand.")
    if receipt.replaced and (epsilon := workers.plan.study.epsilon):
        note(f"{receipt.replaced:,} worker(s) have several signals, and spent epsilon {epsilon:g} on each.")


def _report(receipt: "Receipt", as_json: bool, facts: dict[str, Any]) -> None:
    if as_json:
        print_json({"workers": receipt.signals, **asdict(receipt), **facts})
        return
    counts = {
        "counted": receipt.counted,
        "already counted": receipt.already_counted,
        "refused": receipt.refused,
    }
    outcome = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "none sent"
    if "id" in facts:
        outcome = f"Worker {facts['id']!r} was {'counted' if receipt.counted else 'already counted'}"
    else:
        outcome = f"Signals: {outcome}"
    budget = f" of {facts['bits']}" if facts else ""
    size = receipt.message_bytes / max(1, receipt.signals)
    print(f"{outcome}; {receipt.max_payload_bits}{budget} payload bits in {size:,.0f} message bytes a signal")
    if facts:
        print(f"Privacy: {facts['privacy']}")
    sys.stdout.flush()
