"""The wire contract: committed vectors, an independent worker, refusals, limits and random bytes."""

import json
import random
import shutil
import subprocess
import sys

import msgspec
import numpy as np
import pytest

import fedshot_worker
import independent_worker
from calls import (
    FIXTURES,
    PLAN,
    PLAN_FILE,
    Recorder,
    as_json,
    csv_file,
    drafted,
    make_signals,
    offline_result,
    own_channel,
    part,
    refusal,
    requests_of,
    stub_of,
    table,
)
from fedshot import limits
from fedshot.errors import FedshotError
from fedshot.methods import build_estimator
from fedshot.protocol.noise import worker_keys
from fedshot.protocol.plan import Plan
from fedshot.protocol.reading import read_rows
from fedshot.protocol.wire import join_ids
from fedshot.study.draft import draft_study
from fedshot.study.file import write_study
from fedshot.uplinks.sampler import Sampler
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_worker import Client, Fleet, Signal
from fedshot_worker.single import within_budget
from harness import start, unavailable
from made_up import plain_codes, waves_of

VECTORS = json.loads((FIXTURES / "vectors.json").read_text())


def raw_call(address, name):
    return own_channel(address).unary_unary(f"/fedshot.v1.Aggregator/{name}")


def columns_of(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


@pytest.mark.parametrize("vector", VECTORS["workers"], ids=lambda vector: vector["id"][:12])
def test_both_workers_make_the_committed_messages(vector):
    worker, rows = vector["id"], vector["rows"]
    assert f"{PLAN.fingerprint:016x}" == VECTORS["fingerprint"]
    signal = fedshot_worker.encode(columns_of(rows), worker, PLAN_FILE)
    for name, ours, theirs in [
        ("request", signal.request.SerializeToString(), independent_worker.submit_request),
        ("file", signal.to_bytes(), independent_worker.signal_file),
        ("frame", signal.frame, independent_worker.frame),
    ]:
        assert ours.hex() == theirs(PLAN.data, worker, rows).hex() == vector[name]
    keys = worker_keys([worker.encode()])
    assert f"{keys[0]:016x}" == vector["key"]
    assert PLAN.noise(keys).dither(5)[0].tolist() == vector["dither"]
    assert PLAN.noise(keys).turns()[0] == vector["turn"]


def test_the_check_of_a_frame_is_the_standard_crc():
    assert independent_worker.crc16(b"123456789") == 0x29B1


def test_the_aggregator_answers_the_committed_calls(aggregator):
    address = aggregator().address
    for call in VECTORS["calls"]:
        method, request = raw_call(address, call["method"]), bytes.fromhex(call["request"])
        if call["status"] == "OK":
            assert method(request).hex() == call["response"], call["case"]
        else:
            status, message = refusal(method, request)
            assert (status, message.partition(":")[0]) == (call["status"], call["message"]), call["case"]


@pytest.mark.parametrize("method", ["average", "one-bit"])
def test_an_independent_worker_sends_what_fedshot_would(aggregator, method):
    columns = table(40) | {"size": np.arange(1.0, 41), "kind": ["a", "b", "c", "b"] * 10}
    study = draft_study(columns, "y ~ x * C(kind) + log(size)", method=method, ridge=0.1, seed=11)
    served = aggregator(study)
    rows = json.dumps([dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)])
    command = [sys.executable, independent_worker.__file__, served.address, "søren", rows]
    assert subprocess.check_output(command, text=True) == f"outcome {pb.COUNTED}\n"
    assert fedshot_worker.send(columns, "søren", served.address).already_counted == 1


@pytest.mark.parametrize("keys", [{"method": "surrogate"}, {"method": "waves"}, {"epsilon": 9.0}])
def test_the_documented_forms_are_the_real_ones(keys):
    columns = table(3000)
    first = drafted(columns, **keys)
    found = read_rows(columns, first)
    noise_keys = worker_keys(found.ids)
    plan = waves_of(first, found.rows, noise_keys)[-1].plan
    estimator, (_, batch) = build_estimator(plan), next(found.rows.batches(np.arange(50), 50))
    codes = plain_codes(estimator, batch, noise_keys[:50])
    document = json.loads(plan.data)
    for row, expected in enumerate(codes[:, estimator.layout.sizes > 1].tolist()):
        state = independent_worker.state(document, found.ids[row].decode())
        fields = independent_worker.plain_fields(document, [{k: v[row] for k, v in columns.items()}], state)
        assert [code for code, _ in fields] == expected


def test_the_documented_sampler_is_the_real_one():
    channel = Sampler(bounds=[1.0, 0.5], chances=[0.5, 0.3, 0.2], picks=6, levels=5, epsilon=4)
    values, ids = np.random.default_rng(0).uniform(-0.7, 0.7, (50, 2)), [str(n) for n in range(50)]
    codes = channel.encode(values, PLAN.noise(worker_keys([worker.encode() for worker in ids])))
    for worker, vector, expected in zip(ids, values.tolist(), codes.tolist(), strict=True):
        state = independent_worker.state(json.loads(PLAN.data), worker)
        fields = independent_worker.sample(msgspec.to_builtins(channel), vector, state)
        assert [code for code, _ in fields] == expected


def test_independent_workers_with_private_noise_give_the_right_mean(aggregator):
    columns = table(1000)
    plan, rows = drafted(columns, method="average", epsilon=3), [{"x": -1, "y": 0.7}, {"x": 1, "y": 2.3}]
    served = aggregator(plan)
    requests = [independent_worker.submit_request(plan.data, str(n), rows) for n in range(3000)]
    assert fedshot_worker.relay(map(Signal.from_bytes, requests), served.address).counted == 3000
    result = served.result()
    for name, truth in {"Intercept": 1.5, "x": 0.8}.items():
        assert abs(result.estimate[name] - truth) < 6 * result.std_error[name] < truth / 2


def test_real_workers_put_at_most_the_budget_on_the_socket(serve, tmp_path):
    plan = drafted(table(1000), method="mre-c", bits=32, workers=1000)
    write_study(plan.study, tmp_path / "study.toml")
    served = serve(tmp_path / "study.toml")
    columns = table(1000)
    with Recorder(served.address) as recorder:
        workers = [
            start("send", data, "--id", f"worker-{n}", "--server", recorder.address)
            for n in range(3)
            for data in [csv_file(tmp_path / f"{n}.csv", {k: v[n : 9 * n + 1] for k, v in columns.items()})]
        ]
        for worker in workers:
            assert "was counted" in worker.communicate()[0]
    submits = [message for message in recorder.messages() if message]  # a GetPlan without an id is empty
    assert len(submits) == 3
    for message in submits:
        request = pb.SubmitRequest.FromString(message)
        assert 0 < request.bits <= 8 * len(request.payload) <= 32
        assert len(message) == 9 + 10 + 2 + len(request.payload) + 2 <= 32  # no room for anything else
    with Client(served.address) as client:
        assert (client.result().workers, client.result().max_payload_bits) == (3, request.bits)


def test_a_worker_with_a_plan_file_makes_one_small_call(aggregator):
    with Recorder(aggregator().address) as recorder:
        fedshot_worker.send(table(4), "worker-1", recorder.address, plan=PLAN_FILE)
        [message], [uplink] = list(recorder.messages()), recorder.uplinks
        assert len(message) <= 32
        assert len(uplink) <= 350


def test_a_relay_needs_few_bytes_a_signal(aggregator):
    columns = table(2000) | {"id": [f"{number:08}" for number in range(2000)]}
    with Recorder(aggregator().address) as recorder:
        assert Fleet(columns, recorder.address, worker_column="id").send(relay=True).counted == 2000
        assert sum(map(len, recorder.uplinks)) <= 20 * 2000


def test_bad_mre_c_payloads_are_refused_by_name_and_change_nothing(aggregator):
    plan = drafted(table(1000), method="mre-c", bits=95, workers=1000)
    layout, signals = build_estimator(plan).layout, make_signals(plan, 50)
    served = aggregator(plan)
    with Client(served.address) as client:
        client.submit_batch(part(signals, 1, 50))
        before = client.result()
        good = requests_of(signals)[0]
        assert layout.bits % 8, "this test needs padding"
        cases = [
            ("WRONG_LENGTH", {"bits": plan.bits + 1, "payload": good.payload.ljust(12, b"\0")}),
            ("WRONG_LENGTH", {"bits": good.bits + 1}),
            ("BAD_PADDING", {"payload": good.payload[:-1] + bytes([good.payload[-1] | 1])}),
            ("IMPOSSIBLE_FIELD", {"payload": bytes([good.payload[0] | 0xF0]) + good.payload[1:]}),
            ("UNKNOWN_PLAN", {"plan": good.plan ^ 1}),
        ]
        for name, changes in cases:
            bad = pb.SubmitRequest.FromString(
                good.SerializeToString() + pb.SubmitRequest(**changes).SerializeToString()
            )
            assert refusal(stub_of(served.address).Submit, bad)[1].startswith(f"{name}: ")
        assert client.result() == before
        assert stub_of(served.address).Submit(good).outcome == pb.COUNTED
        assert as_json(client.result()) == offline_result(plan, signals)


def test_a_worker_refuses_to_send_more_than_the_budget():
    assert len(within_budget(make_signals(PLAN, 1), 27)[0].payload) == 27
    with pytest.raises(FedshotError, match="27 bits, and the budget is 26"):
        within_budget(make_signals(PLAN, 1), 26)
    with pytest.raises(FedshotError, match="27 bits, and its budget is 26"):
        fedshot_worker.encode(table(4), "a", msgspec.structs.replace(PLAN, bits=26))


def test_what_is_past_a_limit_is_refused_for_good(aggregator):
    stub = stub_of(aggregator().address)
    many = pb.SubmitBatchRequest(workers=b"a\0" * (limits.MAX_BATCH_SIGNALS + 1))
    assert refusal(stub.SubmitBatch, many)[0] == "INVALID_ARGUMENT"
    huge = pb.SubmitRequest(payload=bytes(limits.MAX_MESSAGE_BYTES))
    assert refusal(stub.Submit, huge)[0] == "RESOURCE_EXHAUSTED"
    assert refusal(stub.GetPlan, pb.GetPlanRequest(worker="w" * 65))[1].startswith("BAD_ID")

    signals = make_signals(PLAN, limits.MAX_BATCH_SIGNALS)
    signals.ids[5] = b"w" * 2_000_000
    request = pb.SubmitBatchRequest(
        plan=signals.plan, bits=27, workers=join_ids(signals.ids), payloads=signals.payloads
    )
    outcomes = stub.SubmitBatch(request).outcomes
    assert (outcomes[5], outcomes.count(pb.COUNTED)) == (pb.BAD_ID, len(signals) - 1)


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"bits": limits.MAX_BITS + 1},
        {
            "model": {
                "response": {"variable": "y", "column": "y"},
                "terms": [{"name": "a", "factors": []}] * 129,
            }
        },
        {"study": {"formula": "y ~ x", "columns": {"x": {"levels": list(map(str, range(1001)))}}}},
        {"reason": "x" * limits.MAX_PLAN_BYTES},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_worker_refuses_a_plan_past_a_limit(tmp_path, change):
    (tmp_path / "plan.json").write_text(json.dumps(json.loads(PLAN.data) | change))
    with pytest.raises(FedshotError, match=r"version 2|<=|limit"):
        fedshot_worker.encode(table(4), "a", tmp_path / "plan.json")


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        place = rng.randrange(len(data) + 1)
        data[place : place + rng.choice([0, 1, 1, 3])] = rng.randbytes(rng.choice([0, 1, 1, 3]))
    return bytes(data)


@pytest.mark.parametrize("method", ["average", "mre-c", "surrogate", "waves"])
def test_random_bytes_never_crash_the_aggregator(aggregator, method):
    plan = drafted(table(1000), method=method, patience=0.01)
    address, rng, signals = aggregator(plan).address, random.Random(0), make_signals(plan, 400)
    batch = pb.SubmitBatchRequest(
        plan=signals.plan, bits=signals.bits, workers=join_ids(signals.ids), payloads=signals.payloads
    )
    noise = pb.SubmitBatchRequest(plan=batch.plan, bits=batch.bits, workers=batch.workers.upper())
    noise.payloads = (
        np.where(
            np.arange(signals.width) == signals.width - 1,
            0,
            np.frombuffer(rng.randbytes(len(batch.payloads)), np.uint8).reshape(400, -1),
        )
        .astype(np.uint8)
        .tobytes()
    )
    seeds = {
        "Submit": requests_of(signals),
        "SubmitBatch": [batch, noise] * 20,
        "GetPlan": [pb.GetPlanRequest(worker="abc")] * 20,
    }
    statuses = set()
    for name, requests in seeds.items():
        call = raw_call(address, name)
        messages = [mutated(request.SerializeToString(), rng) for request in requests]
        futures = [call.future(message) for message in [*messages, *map(rng.randbytes, range(40))]]
        statuses |= {future.code().name for future in futures}
    assert (
        {"OK", "INVALID_ARGUMENT"}
        <= statuses
        <= {"OK", "INVALID_ARGUMENT", "FAILED_PRECONDITION", "ALREADY_EXISTS"}
    )
    with Client(address) as client:
        assert client.close_study(force=True).workers == client.result().workers
        assert np.isfinite(list(client.result().estimate.values())).all()


def with_one_value_changed(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        place = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[place] = with_one_value_changed(value[place], rng)
        return value
    return rng.choice(
        [0, 1, -1, 3, 70, 10**6, 2**63, 0.0, 1e-300, 1e300, -1e308, "", "x", None, True, [], [1], {}]
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "keys",
    [
        {"method": "average"},
        {"method": "average", "epsilon": 2},
        {"method": "mre-c"},
        {"method": "surrogate"},
        {"method": "surrogate", "family": "huber"},
        {"method": "waves"},
    ],
    ids=lambda keys: "-".join(map(str, keys.values())),
)
def test_a_damaged_plan_gives_a_signal_or_a_named_error(keys, tmp_path):
    columns, rng, outcomes = table(1000), random.Random(0), set()
    good = json.loads(drafted(columns, **keys).data) | {"admit": 1}
    rows = {name: values[:1] for name, values in columns.items()}
    for number in range(300):
        plan = json.loads(json.dumps(good))
        if number % 2:
            plan["settings"] = with_one_value_changed(plan["settings"], rng)
        data = json.dumps(plan if number % 2 else with_one_value_changed(plan, rng)).encode()
        try:
            plan = Plan.from_bytes(data if number % 10 else mutated(data, rng))
            signal = fedshot_worker.encode(rows, f"w{number}", plan, outbox=tmp_path)
            outcomes.add(len(signal.payload) <= plan.bits)
        except FedshotError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_random_signal_files_never_crash_a_relay(aggregator, tmp_path):
    rng, folder = random.Random(0), tmp_path / "signals"
    folder.mkdir()
    for number, request in enumerate(requests_of(make_signals(PLAN, 300))):
        (folder / str(number)).write_bytes(mutated(request.SerializeToString(), rng))
    with Client(aggregator().address) as client:
        receipt = fedshot_worker.relay(fedshot_worker.read_signal_files([folder]), client.endpoint)
        assert receipt.signals == 300
        assert 0 < receipt.counted == client.status().workers < receipt.refused


def test_grpcurl_can_use_health_and_reflection(aggregator):
    grpcurl = shutil.which("grpcurl") or unavailable("grpcurl is not installed")
    address = aggregator().address

    def curl(*words):
        return subprocess.check_output([grpcurl, "-plaintext", address, *words], text=True)

    assert "fedshot.v1.Aggregator.SubmitBatch" in curl("list", "fedshot.v1.Aggregator").split()
    assert json.loads(curl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    assert json.loads(curl("fedshot.v1.Aggregator/GetStatus"))["method"] == "average"
