"""The steps of docker-compose.yml around `fedshot serve`: set up a run, send its signals, report on it.

They join the `fedshot` command in this script only, and so report errors as it does.
"""

import fcntl
import hashlib
import math
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from typer import Option

from fedshot.errors import FedshotError, InputError
from fedshot.inference.pooled import pooled_fit
from fedshot.protocol.plan import Plan
from fedshot.protocol.reading import read_rows
from fedshot.results.summary import number, verdict
from fedshot.results.text import aligned
from fedshot.simulation import SyntheticFleet
from fedshot.study.file import parse_settings
from fedshot.system.files import write_private
from fedshot.system.progress import ignore_progress
from fedshot_cli.connection import Server, WorkerConnection
from fedshot_cli.main import app, main
from fedshot_cli.options import Json
from fedshot_cli.output import note, show_result
from fedshot_server import TokenKey, load_plan, make_credentials, read_result
from fedshot_server.state.head import Stage
from fedshot_server.state.opening import open_to_read
from fedshot_server.stores import open_store
from fedshot_worker import Client, Endpoint, Fleet, Receipt
from fedshot_worker.job import Job

SECRETS, OUTBOX, CURRENT = Path("/secrets"), Path("/outbox"), Path("/state/current")
STUDY, DATA = Path("/input/study"), Path("/input/data")
STATE, REFERENCE = CURRENT / "state.db", CURRENT / "reference.json"
UNSENT = Path("/parts")  # a file for each, which is locked while a container sends it
HOLDINGS = {
    "aggregator": ["ca.pem", "server.pem", "server.key", "token.key"],
    "workers": ["ca.pem"],
    "operator": ["ca.pem", "operator.token"],
}
SIMULATED = {"method": "mre-c", "bits": 256}
CHUNK_ROWS = 1 << 20  # drawn at once, so that memory does not grow with the fleet
PATIENCE_SECONDS = 300.0


class Part(msgspec.Struct):
    """One container's share of the workers."""

    index: int
    count: int
    simulated: SyntheticFleet | None  # or else they are those of DATA


class Reference(msgspec.Struct):
    """What the estimate is set beside."""

    name: str
    values: list[float]


@app.command()
def setup(
    workers: Annotated[int, Option(envvar="WORKERS")],
    rows: Annotated[int, Option(envvar="ROWS")],
    problem: Annotated[str, Option(envvar="PROBLEM")],
    seed: Annotated[int, Option(envvar="SEED")],
    containers: Annotated[int, Option(envvar="CONTAINERS", min=1)],
    bits: Annotated[int | None, Option(envvar="BITS")] = None,
    method: Annotated[str | None, Option(envvar="METHOD")] = None,
    settings: Annotated[str, Option("--set", envvar="SET")] = "",
) -> None:
    """Plan the study, choose its state, hand out credentials, and list the parts that are to be sent."""
    keys = {"method": method, "bits": bits} | parse_settings(settings.split())
    keys = {key: value for key, value in keys.items() if value is not None}
    if STUDY.is_char_device() != DATA.is_char_device():  # a file that is not given is /dev/null
        raise InputError("give both STUDY and DATA, or neither")
    if STUDY.is_char_device():
        simulated = SyntheticFleet(problem, workers, rows, seed=seed)
        plan, ids = simulated.plan(**SIMULATED | keys), simulated.ids(0, workers)
        reference, source = Reference("truth", simulated.minimiser.tolist()), repr(simulated).encode()
    else:
        simulated, plan = None, load_plan(STUDY, keys)
        found = read_rows(DATA, plan, plan.study.worker_column)
        note(found.note)
        pooled = pooled_fit(plan, found.rows)
        if pooled is None:
            raise InputError("the pooled fit does not converge; `fedshot fit` on this table says why")
        ids, reference = found.ids, Reference("pooled fit", pooled[0].tolist())
        with DATA.open("rb") as table:
            source = hashlib.file_digest(table, "sha256").digest()

    name = choose_state(plan, source)
    write_private(REFERENCE, msgspec.json.encode(reference))
    hand_out_credentials(ids.tolist())
    for path in UNSENT.iterdir():
        path.unlink()
    if is_finished():
        note(f"Run {name} is already closed, and its result stands.")
        return
    for index in range(containers):
        write_private(UNSENT / str(index), msgspec.json.encode(Part(index, containers, simulated)))
    note(f"Run {name}: {len(ids):,} workers in {containers} container(s), {plan.method}, {plan.bits} bits")


def choose_state(plan: Plan, source: bytes) -> str:
    """Each study and set of rows has a folder of its own, so that a run resumes and none replaces another."""
    name = hashlib.sha256(msgspec.json.encode(plan.study, order="sorted") + source).hexdigest()[:12]
    write_private(CURRENT.with_name(name) / "plan.json", plan.data)
    CURRENT.unlink(missing_ok=True)
    CURRENT.symlink_to(name)
    return name


def hand_out_credentials(ids: list[bytes]) -> None:
    authority = SECRETS / "authority"
    make_credentials(authority, hosts=["aggregator"])
    for role, names in HOLDINGS.items():
        for name in names:
            write_private(SECRETS / role / name, (authority / name).read_bytes())
    key = TokenKey.read(authority / "token.key")
    write_private(SECRETS / "workers/fleet.token", "\n".join(key.issue("worker", id) for id in ids).encode())


def is_finished() -> bool:
    """The aggregator of such a run takes no signal and exits by itself, so nobody may wait for it."""
    deadline = Plan.from_file(CURRENT / "plan.json").study.deadline
    if deadline is not None and deadline <= datetime.now(UTC):
        return True
    if not STATE.exists():
        return False
    with closing(open_store(STATE, serving=False)) as store, store.transaction():
        return store.exists() and open_to_read(store).head().stage is not Stage.OPEN


@app.command()
def work(server: Server) -> None:
    """Send the signals of some parts, with a Submit and a token for each worker."""
    aggregator = endpoint(server, SECRETS / "workers/fleet.token")
    for part in unsent_parts():
        if part.simulated is None:
            receipt = Fleet(DATA, aggregator, part=(part.index, part.count), outbox=OUTBOX).send()
        else:
            receipt = send_simulated(part.simulated, part, aggregator)
        receipt.raise_if_refused()
        note(
            f"Part {part.index + 1} of {part.count}: "
            f"{receipt.counted:,} counted, {receipt.already_counted:,} already counted"
        )


def endpoint(server: str, tokens: Path) -> Endpoint:
    ca = tokens.with_name("ca.pem")
    return WorkerConnection(server=server, ca=ca, token_file=tokens, timeout=PATIENCE_SECONDS).endpoint()


def unsent_parts() -> Iterator[Part]:
    """Replicas are not told their numbers, so each takes the parts that no other has locked."""
    for path in sorted(UNSENT.iterdir()):
        with suppress(FileNotFoundError, BlockingIOError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield msgspec.json.decode(path.read_bytes(), type=Part)
            path.unlink()


def send_simulated(fleet: SyntheticFleet, part: Part, aggregator: Endpoint) -> Receipt:
    first, stop = (fleet.m * index // part.count for index in (part.index, part.index + 1))
    ids, size, receipt = fleet.ids(first, stop), max(1, CHUNK_ROWS // fleet.n), Receipt()
    with Client(aggregator) as client:
        plan, _ = client.plan()
        # In the order in which waves admit them, or one chunk would wait while a later one was wanted.
        order = np.argsort(np.maximum(plan.noise(fleet.keys(first, stop)).turns(), plan.admit), kind="stable")
        for start in range(0, len(order), size):
            chunk = order[start : start + size]
            rows = fleet.batch(first + chunk).rows()
            plan, run = client.plan()
            receipt += Job(plan.data, run, rows, ids[chunk], OUTBOX).send(aggregator, False, ignore_progress)
    return receipt


@app.command()
def report(server: Server, as_json: Json = False) -> None:
    """Close the study, and print its estimate beside the truth or the pooled fit."""
    if not is_finished():
        wait_for_workers()
        with Client(endpoint(server, SECRETS / "operator/operator.token")) as client:
            client.close_study(force=True)  # every worker has sent, and the verdict is printed
    result, reference = read_result(STATE), msgspec.json.decode(REFERENCE.read_bytes(), type=Reference)
    if not result.estimate:
        raise FedshotError("the study closed before any signal was counted")
    beside = dict(zip(result.estimate, reference.values, strict=True))
    error = math.dist(result.estimate.values(), beside.values())
    if as_json:
        show_result(result, as_json=True, extra={"reference": beside, "error": error})
        return
    rows = [[term, number(result.estimate[term]), number(value)] for term, value in beside.items()]
    print(  # at once, since the aggregator prints at the same time
        f"{aligned(['term', 'estimate', reference.name], rows)}\n"
        f"Error: {number(error)} from the {reference.name}, with {result.workers:,} workers\n"
        f"Verdict: {verdict(result)}"
    )


def wait_for_workers() -> None:
    """Compose starts the report once any one worker container has ended, and closing cannot be undone."""
    for path in UNSENT.iterdir():
        with suppress(FileNotFoundError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
    if any(UNSENT.iterdir()):
        raise FedshotError("some workers have not sent, so the study stays open; `docker compose up` resumes")


if __name__ == "__main__":
    main()
