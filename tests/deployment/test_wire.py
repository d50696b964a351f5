"""For every method, what a proxy sees between workers and the aggregator."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import fedshot_worker
from calls import drafted, table
from deployment.wire import TwoWayRecorder, fields, measure, streams
from fedshot.methods import METHOD_NAMES
from fedshot_server import Aggregator

IDS = [f"id-{number:05}" for number in range(120)]
BUDGET = 61  # not a whole number of bytes
CASES = {method: {"method": method} for method in [*METHOD_NAMES, "auto"]} | {"private": {"epsilon": 2}}


def record(plan, folder, rows_of):
    """Each worker sends by itself, all at once. Returns every call, and the plans that came back."""
    with (
        Aggregator(plan, folder / "state.db", "127.0.0.1:0") as aggregator,
        TwoWayRecorder(aggregator.address) as proxy,
        ThreadPoolExecutor(len(IDS)) as threads,
    ):
        list(threads.map(lambda w: fedshot_worker.send(rows_of(w), w, proxy.address, outbox=folder / w), IDS))
    answers = [fields(stream.message) for link in proxy.downlinks for stream in streams(link)]
    plans = [answer[1] for answer in answers if isinstance(answer.get(1), bytes)]
    fingerprints = {hashlib.sha256(data).digest()[:8][::-1] for data in plans}
    return [stream for link in proxy.uplinks for stream in streams(link)], fingerprints


@pytest.mark.parametrize("case", CASES)
def test_one_submit_each_within_the_budget_in_an_envelope_that_ignores_the_rows(case, tmp_path):
    columns = table(5 * len(IDS)) | {"id": 5 * IDS}
    plan = drafted(columns, bits=BUDGET, worker_column="id", max_rows=9, patience=0.3, **CASES[case])
    row_sets = {
        "one row each": lambda worker: {"x": [0.0], "y": [1.5]},
        "other rows": lambda worker: {
            c: columns[c][int(worker[3:]) :][: 2 + int(worker[3:]) % 8] for c in "xy"
        },
    }
    headers, lengths, payloads = set(), {}, []
    for name, rows_of in row_sets.items():
        calls, fingerprints = record(plan, tmp_path / name, rows_of)
        assert (len(fingerprints) > 1) == (plan.admit < 1)
        submits = []
        for call in calls:
            # The proxy's port, and the time that is left of a deadline.
            assert call.headers.pop(":authority").startswith("127.0.0.1:")
            if call.headers[":path"].endswith("/GetPlan"):
                del call.headers["grpc-timeout"]
                assert fields(call.message) in [{}, *({1: worker.encode()} for worker in IDS)]
            else:
                assert call.headers[":path"].endswith("/Submit")
                submits.append(fields(call.message))
            headers.add(tuple(call.headers.items()))

        assert sorted(submit[2].decode() for submit in submits) == IDS
        for submit in submits:
            assert list(submit) == [1, 2, 3, 4]
            fingerprint, _, payload, bits = submit.values()
            assert fingerprint in fingerprints
            assert 0 < bits == lengths.setdefault(fingerprint, bits) <= BUDGET
            assert len(payload) == -(-bits // 8)
            assert int.from_bytes(payload) % (1 << -bits % 8) == 0
        payloads.append({submit[2]: submit[3] for submit in submits})
    assert len(headers) == 2  # GetPlan's and Submit's
    assert payloads[0] != payloads[1]


def test_tls_and_a_token_keep_a_worker_and_a_relay_small(tmp_path):
    assert measure(tmp_path / "worker", True)[2] <= 2500
    assert measure(tmp_path / "relay", True, 1000, relay=True)[2] <= 20
