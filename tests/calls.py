"""Plans, rows and signals for the tests of the service, and ways to call it without the worker package."""

import json
import socket
import threading
from pathlib import Path

import grpc
import msgspec
import numpy as np

from fedshot.api import plan_study
from fedshot.methods import build_estimator
from fedshot.protocol.estimator import Wave
from fedshot.protocol.noise import worker_keys
from fedshot.protocol.plan import Plan
from fedshot.protocol.steps import encode_rows, tally_payloads
from fedshot.protocol.wire import Signals, join_ids
from fedshot.results.decoding import decode_result
from fedshot.study.draft import draft_study
from fedshot.v1 import fedshot_pb2 as pb
from fedshot.v1.fedshot_pb2_grpc import AggregatorStub
from made_up import rows_of

FIXTURES = Path(__file__).parent / "fixtures"
PLAN_FILE = FIXTURES / "plan.json"
PLAN = Plan.from_bytes(PLAN_FILE.read_bytes())


def plan_with(**keys):
    """The committed plan, with other keys in its study."""
    study = msgspec.structs.replace(PLAN.study, **keys)
    return Plan.from_bytes(msgspec.structs.replace(PLAN, study=study).data)


def drafted(columns, **keys):
    return plan_study(draft_study(columns, "y ~ x", **keys))


def exact_plan(**keys):
    """For four rows a worker. Its result is reliable once a few dozen have sent."""
    return drafted(
        table(4000), **{"method": "surrogate", "workers": 1000, "mean_rows": 4, "max_rows": 4} | keys
    )


def edited(plan, **keys):
    """As if its study file had been edited."""
    return plan_study(msgspec.structs.replace(plan.study, **keys))


def plan_file(folder, plan):
    (folder / "plan.json").write_bytes(plan.data)
    return folder / "plan.json"


def table(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, rows)
    return {"x": x, "y": 1.5 + 0.8 * x + rng.uniform(-1, 1, rows)}


def csv_file(path, columns):
    lines = [",".join(columns), *(",".join(map(str, row)) for row in zip(*columns.values(), strict=True))]
    path.write_text("\n".join(lines) + "\n")
    return path


def make_signals(plan, ids, seed=0):
    """From four rows each. `ids` may be a number of workers."""
    ids = [f"w{number}".encode() for number in range(ids)] if isinstance(ids, int) else ids
    columns, estimator = table(4 * len(ids), seed), build_estimator(plan)
    rows = rows_of(np.column_stack([np.ones(4 * len(ids)), columns["x"]]), columns["y"], np.full(len(ids), 4))
    payloads = encode_rows(estimator, rows, worker_keys(ids))
    return Signals(plan.fingerprint, estimator.layout.bits, ids, payloads.tobytes())


def part(signals, start, stop):
    return signals.select((start <= np.arange(len(signals))) & (np.arange(len(signals)) < stop))


def requests_of(signals):
    return [
        pb.SubmitRequest(plan=signals.plan, bits=signals.bits, worker=worker, payload=payload.tobytes())
        for worker, payload in zip(signals.ids, signals.table, strict=True)
    ]


def offline_result(plan, signals):
    estimator = build_estimator(plan)
    tally = tally_payloads(estimator, signals.table, worker_keys(signals.ids))
    return as_json(decode_result([Wave(estimator, tally)]))


def outcomes_of(address, signals):
    request = pb.SubmitBatchRequest(
        plan=signals.plan, bits=signals.bits, workers=join_ids(signals.ids), payloads=signals.payloads
    )
    return list(stub_of(address).SubmitBatch(request, timeout=60).outcomes)


def as_json(result):
    return json.loads(msgspec.json.encode(result))


def own_channel(address):
    """With a connection of its own."""
    options = {"enable_http_proxy": 0, "use_local_subchannel_pool": 1, "max_reconnect_backoff_ms": 100}
    return grpc.insecure_channel(address, [(f"grpc.{name}", value) for name, value in options.items()])


def stub_of(address):
    return AggregatorStub(own_channel(address))


def refusal(call, *arguments, **options):
    """The status and message with which a call fails."""
    try:
        call(*arguments, timeout=30, **options)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    raise AssertionError("the call succeeded")


class Recorder:
    """A TCP proxy on loopback that keeps what each client sent."""

    def __init__(self, target):
        self._target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.uplinks = []
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def messages(self):
        """The gRPC messages in the clients' HTTP/2 DATA frames. Each must fit one frame."""
        for uplink in self.uplinks:
            place = len(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            while place < len(uplink):
                length, kind = int.from_bytes(uplink[place : place + 3]), uplink[place + 3]
                if kind == 0 and length:
                    yield bytes(uplink[place + 9 + 5 : place + 9 + length])
                place += 9 + length

    def _accept(self):
        while True:
            try:
                client, _ = self._listener.accept()
            except OSError:
                return
            server = socket.create_connection(self._target)
            self.uplinks.append(bytearray())
            for ends in [(client, server, self.uplinks[-1]), (server, client, bytearray())]:
                threading.Thread(target=self._pump, args=ends, daemon=True).start()

    @staticmethod
    def _pump(source, sink, record):
        with source:
            try:
                while data := source.recv(65536):
                    record += data
                    sink.sendall(data)
                sink.shutdown(socket.SHUT_WR)
            except OSError:
                return
