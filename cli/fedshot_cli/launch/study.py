"""A study in a sandbox: `serve` in one container, `send` in one for each worker, and then `close`."""

import tempfile
from pathlib import Path

import msgspec

from fedshot.protocol.noise import worker_keys
from fedshot.protocol.plan import Plan
from fedshot.results.result import Result
from fedshot_cli.launch.sandbox import Sandbox
from fedshot_cli.launch.tables import Tables
from fedshot_cli.output import note, progress
from fedshot_server import TokenKey, make_credentials

SERVE = ["serve", "plan.json", "--listen=0.0.0.0:50051", "--credentials=.", "--exit-on-close", "--json"]
CALL = ["--server=aggregator:50051", "--ca=ca.pem", "--token-file=token", "--timeout=120"]


def run_study(box: Sandbox, plan: Plan, tables: Tables, parallel: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        made = {path.name: path.read_bytes() for path in make_credentials(folder, hosts=["aggregator"])}
        key = TokenKey.read(Path(folder, "token.key"))
    own = {name: made[name] for name in ("server.pem", "server.key", "token.key")}
    aggregator = box.start("aggregator", SERVE, own | {"plan.json": plan.data})
    running = {"the aggregator": aggregator}
    note(f"{len(tables):,} workers, {min(parallel, len(tables))} at a time, on the network {box.name}")

    # In the order in which waves admit them, or those who wait would hold every place.
    turns = dict(zip(tables, plan.noise(worker_keys(list(tables))).turns(), strict=True))
    waiting = sorted(tables, key=turns.__getitem__, reverse=True)
    with progress("Sending", len(tables)) as advance:
        while "the aggregator" in running and (waiting or len(running) > 1):
            while waiting and len(running) <= parallel:
                worker = waiting.pop()
                token = key.issue("worker", worker).encode()
                files = {"rows": tables[worker], "ca.pem": made["ca.pem"], "token": token}
                command = ["send", "rows", f"--id={worker.decode()}", *CALL]
                running[f"worker {worker.decode()!r}"] = box.start("worker", command, files)
            for name in box.await_some(running):
                if (container := running.pop(name)) is not aggregator:
                    container.remove(v=True)
                    advance(1)

    if not aggregator.logs(stderr=False):  # else the study's own `close_after` or `deadline` has closed it
        files = {"ca.pem": made["ca.pem"], "token": made["operator.token"]}
        box.await_some({"the operator": box.start("operator", ["close", "--force", *CALL], files)})
    box.await_some({"the aggregator": aggregator})
    return msgspec.json.decode(aggregator.logs(stderr=False), type=Result)
