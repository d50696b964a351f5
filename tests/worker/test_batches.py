"""Batches that fit the link."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

from calls import PLAN, csv_file, make_signals, own_channel, table
from fedshot.protocol.wire import SERVICE
from fedshot_worker import Endpoint, Fleet, relay
from fedshot_worker.batches import BATCH_BYTES, FIRST_BYTES, BatchSize
from fedshot_worker.single import within_budget
from harness import run_json
from links import DroppingLink, LimitingProxy, ThinLink


def long_ids(count):
    return [f"{number:064}" for number in range(count)]


def signals_of(ids):
    return within_budget(make_signals(PLAN, [worker.encode() for worker in ids]), PLAN.bits)


@pytest.mark.parametrize("limit", [1_000_000, 5_000])
def test_batches_shrink_behind_a_proxy_that_answers_413(aggregator, limit):
    ids = long_ids(40_000 if limit > 5_000 else 2_000)
    with LimitingProxy(aggregator().address, limit) as proxy:
        assert relay(signals_of(ids), proxy.address).counted == len(ids)
    assert 1 <= proxy.refused <= 3


def test_batches_shrink_behind_a_grpc_proxy_with_a_limit(aggregator):
    with ExitStack() as cleanup:
        channel = cleanup.enter_context(own_channel(aggregator().address))

        def forward(name):
            call = channel.unary_unary(f"/{SERVICE}/{name}")
            return grpc.unary_unary_rpc_method_handler(lambda request, _: call(request))

        handlers = grpc.method_handlers_generic_handler(
            SERVICE, {n: forward(n) for n in ("GetPlan", "SubmitBatch")}
        )
        pool = cleanup.enter_context(ThreadPoolExecutor(2))
        proxy = grpc.server(pool, [handlers], options=[("grpc.max_receive_message_length", 100_000)])
        address = f"127.0.0.1:{proxy.add_insecure_port('127.0.0.1:0')}"
        proxy.start()
        cleanup.callback(proxy.stop, None)
        fleet = Fleet(table(20_000) | {"id": long_ids(20_000)}, address, worker_column="id")
        assert fleet.send(relay=True).counted == 20_000


def test_batches_shrink_on_a_link_that_drops_every_long_call(aggregator):
    served = aggregator()
    with DroppingLink(served.address, 12_000) as link:
        receipt = relay(signals_of(long_ids(600)), Endpoint(link.address, timeout=10))
    assert (receipt.signals, receipt.refused, served.result().workers) == (600, 0, 600)


@pytest.mark.parametrize(
    ("bits_a_second", "longest"), [(9_600, 14), (32_000, 10), (10**6, 10), (10**9, 0.01)]
)
def test_the_size_settles_at_what_the_link_carries_in_good_time(bits_a_second, longest):
    size, seconds = BatchSize(), []
    for _ in range(3):
        seconds.append(8 * size.bytes / bits_a_second)
        size.answered(size.bytes, seconds[-1], was_full=True)
    assert max(seconds) <= longest
    assert seconds[1] == pytest.approx(longest, rel=0.2)


def test_the_size_recovers_after_an_outage():
    size = BatchSize()
    for _ in range(100):
        size.failed(FIRST_BYTES)
    for _ in range(20):
        size.answered(size.bytes, 0.01, was_full=True)
    assert size.bytes == BATCH_BYTES


@pytest.mark.slow
@pytest.mark.parametrize(("bits_a_second", "workers"), [(32_000, 5_000), (9_600, 1_500)])
def test_a_fleet_that_needs_minutes_on_a_thin_link_is_counted(aggregator, tmp_path, bits_a_second, workers):
    rows = csv_file(tmp_path / "rows.csv", table(workers) | {"id": long_ids(workers)})
    with ThinLink(aggregator().address, bits_a_second) as link:
        receipt = run_json("fleet", rows, "--worker-column", "id", "--relay", "--server", link.address)
    assert receipt["counted"] == workers
