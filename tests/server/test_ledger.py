"""One contract for both stores, through the ledger that uses them."""

from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime, timedelta

import msgspec
import numpy as np
import pytest

from calls import (
    PLAN,
    as_json,
    drafted,
    make_signals,
    offline_result,
    part,
    plan_with,
    table,
)
from fedshot.errors import InputError
from fedshot.protocol import schedule
from fedshot.protocol.wire import Signals
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_server import read_result, tallies
from fedshot_server.ending import Unreliable
from fedshot_server.ledger import Ledger
from fedshot_server.quiet import Quiet
from fedshot_server.state import tables
from fedshot_server.state.head import Stage
from fedshot_server.stores import StoreError, open_store

SIGNALS = make_signals(PLAN, 100)
OTHERS = make_signals(PLAN, 100, seed=1)  # under the same ids


@pytest.fixture
def open_ledger(state):
    """Each call is another replica, or a restart."""
    with ExitStack() as stores:

        def open_ledger(plan=PLAN, force=False):
            if "://" in state or not opened:  # a SQLite file has one writer, which the ledgers then share
                opened.append(stores.enter_context(closing(open_store(state))))
            return Ledger(opened[-1], plan, force)

        opened = []
        yield open_ledger


def settle(ledger):
    while ledger.work():
        pass


def record(ledger, signals):
    return ledger.record([signals])[0].tolist()


def test_a_repeat_counts_once_and_a_change_is_told(open_ledger, state):
    ledger = open_ledger()
    together = ledger.record([part(SIGNALS, 0, 60), part(SIGNALS, 50, 100), part(OTHERS, 0, 2)])
    assert [outcomes.tolist() for outcomes in together] == [
        [pb.COUNTED] * 60,
        [pb.ALREADY_COUNTED] * 10 + [pb.COUNTED] * 40,
        [pb.CONFLICT] * 2,
    ]
    for reader in (ledger, open_ledger()):
        assert set(record(reader, SIGNALS)) == {pb.ALREADY_COUNTED}
        assert set(record(reader, OTHERS)) == {pb.CONFLICT}
        assert reader.head.workers == 100
    assert as_json(read_result(state)) == offline_result(PLAN, SIGNALS)


def test_order_batching_replicas_and_pages_change_no_bit_of_the_result(open_ledger, state, monkeypatch):
    monkeypatch.setattr(tables, "PAGE_SIGNALS", 7)
    replicas, rng = [open_ledger(), open_ledger()], np.random.default_rng(0)
    counted = 0
    for share in [*rng.uniform(0, 0.2, 20), 1]:
        ledger = replicas[rng.integers(2)]
        if chosen := SIGNALS.select(rng.random(100) < share):
            counted += record(ledger, chosen).count(pb.COUNTED)
        if ledger.has_work():
            ledger.work()
    replicas[0].close(force=True)
    assert counted == replicas[0].head.workers == 100
    assert as_json(read_result(state)) == offline_result(PLAN, SIGNALS)


@pytest.mark.parametrize("committed", [False, True])
def test_a_commit_of_unknown_fate_is_counted_once(open_ledger, monkeypatch, committed):
    ledger = open_ledger()
    real = ledger.mirror.tables.store.transaction

    @contextmanager
    def failing():
        with real():
            yield
            if not committed:
                raise StoreError("lost before the commit")
        raise StoreError("lost after the commit")

    with monkeypatch.context() as patch:
        patch.setattr(ledger.mirror.tables.store, "transaction", failing)
        with pytest.raises(StoreError):
            record(ledger, SIGNALS)
    assert set(record(ledger, SIGNALS)) == {pb.ALREADY_COUNTED if committed else pb.COUNTED}
    assert ledger.head.workers == open_ledger().head.workers == 100


def test_a_store_that_went_back_in_time_acknowledges_nothing(open_ledger):
    ledger = open_ledger()
    earlier, stored = ledger.head, ledger.mirror.tables
    record(ledger, SIGNALS)
    with stored.store.transaction():
        stored.store.run("DELETE FROM fedshot_signals")
        stored.save_head(earlier)
    with pytest.raises(StoreError, match="lost data"):
        record(ledger, SIGNALS)


def test_the_count_closes_the_study_exactly_across_replicas(open_ledger, state):
    plan = plan_with(close_after=70)
    signals, first, second = make_signals(plan, 100), open_ledger(plan), open_ledger(plan)
    record(first, part(signals, 0, 50))
    assert record(second, signals) == [pb.ALREADY_COUNTED] * 50 + [pb.COUNTED] * 20 + [pb.CLOSED] * 30
    assert set(record(first, part(signals, 70, 100))) == {pb.CLOSED}
    for ledger in (first, second):
        settle(ledger)
        assert ledger.finished
        assert not ledger.has_work()
    assert as_json(read_result(state)) == offline_result(plan, part(signals, 0, 70))


def test_no_signal_counts_after_the_deadline(open_ledger, state):
    plan = plan_with(deadline=datetime.now(UTC) - timedelta(seconds=1))
    ledger = open_ledger(plan, force=True)
    assert record(ledger, make_signals(plan, 1)) == [pb.CLOSED]
    assert ledger.finished
    assert (read_result(state).workers, read_result(state).reliable) == (0, False)


@pytest.mark.parametrize("keep_signals", [False, True])
def test_closing_keeps_the_ids_and_the_result(open_ledger, keep_signals):
    plan = plan_with(keep_signals=keep_signals)
    ledger, replica = open_ledger(plan), open_ledger(plan)
    record(ledger, make_signals(plan, 100))
    replica.mirror.refresh()
    ledger.close(force=True)
    for reader in (ledger, replica, open_ledger(plan)):
        assert record(reader, make_signals(plan, 101))[100] == pb.CLOSED
        changed = set(record(reader, make_signals(plan, 100, seed=1)))
        assert changed == {pb.CONFLICT if keep_signals else pb.ALREADY_COUNTED}
    with ledger.mirror.transaction() as head:
        [entry] = ledger.mirror.tables.page(0, head, ledger.mirror.estimators).entries
    assert bool(entry.payloads) == keep_signals


def test_a_close_is_taken_back_if_late_signals_have_spoilt_the_result(open_ledger):
    """As when another replica counts or withdraws between the service's own check and the close."""
    ledger = open_ledger()
    record(ledger, part(SIGNALS, 0, 1))
    with pytest.raises(Unreliable):
        ledger.close(force=False)
    assert record(open_ledger(), part(SIGNALS, 1, 2)) == [pb.COUNTED]


def test_a_withdrawal_during_the_last_decode_is_in_the_frozen_result(open_ledger, state, monkeypatch):
    first, second = open_ledger(), open_ledger()
    record(first, SIGNALS)

    def overtaken(waves, real=tallies.decode_result):
        monkeypatch.setattr(tallies, "decode_result", real)
        second.withdraw(SIGNALS.ids[0])
        return real(waves)

    monkeypatch.setattr(tallies, "decode_result", overtaken)
    first.close(force=True)
    assert as_json(read_result(state)) == offline_result(PLAN, part(SIGNALS, 1, 100))


def test_replicas_agree_through_any_mix_of_signals_and_withdrawals(open_ledger, state, monkeypatch):
    monkeypatch.setattr(tables, "PAGE_SIGNALS", 7)
    replicas, rng = [open_ledger(), open_ledger()], np.random.default_rng(0)
    counted, withdrawn = {}, set()
    for seed in range(40):
        ledger = replicas[rng.integers(2)]
        signals = make_signals(PLAN, 30, seed % 4).select(rng.random(30) < 0.3)
        for worker, row, outcome in zip(signals.ids, signals.table, record(ledger, signals), strict=True):
            payload = row.tobytes()
            if worker not in counted and (worker, payload) not in withdrawn:
                assert outcome == pb.COUNTED
                counted[worker] = payload
            else:
                assert outcome == (pb.ALREADY_COUNTED if counted.get(worker) == payload else pb.CONFLICT)
        ledger.work()
        worker = list(counted)[rng.integers(len(counted))]
        replicas[rng.integers(2)].withdraw(worker)
        withdrawn.add((worker, counted.pop(worker)))
    expected = offline_result(PLAN, Signals(PLAN.fingerprint, 27, list(counted), b"".join(counted.values())))
    for ledger in replicas:
        assert as_json(ledger.decoder.result(ledger.mirror.snapshot())) == expected
    assert as_json(read_result(state)) == expected


def test_a_close_that_was_cut_short_is_finished_by_the_next_start(open_ledger, state, monkeypatch):
    ledger = open_ledger()
    record(ledger, SIGNALS)
    with monkeypatch.context() as patch:
        patch.setattr(tallies, "decode_result", lambda waves: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ledger.close(force=True)
    restarted = open_ledger()
    assert restarted.head.closed
    assert restarted.has_work()
    settle(restarted)
    assert (restarted.head.stage, restarted.head.erased) == (Stage.FROZEN, True)
    assert as_json(read_result(state)) == offline_result(PLAN, SIGNALS)


def test_another_study_is_refused_and_the_same_one_resumes_its_stored_plan(open_ledger):
    open_ledger()
    with pytest.raises(InputError, match=r"different study \(it differs in seed\)"):
        open_ledger(plan_with(seed=8))
    assert open_ledger(msgspec.structs.replace(PLAN, unit=2.0000001)).latest.data == PLAN.data


def test_a_later_state_version_is_refused(open_ledger):
    store = open_ledger().mirror.tables.store
    with store.transaction():
        store.run("UPDATE fedshot_study SET version = 3")
    with pytest.raises(InputError, match="state version 3"):
        open_ledger()


def test_racing_replicas_add_one_plan_and_late_signals_keep_theirs(open_ledger, monkeypatch):
    plan = drafted(table(20_000), method="waves", patience=1e-9)
    first, second = open_ledger(plan), open_ledger(plan)
    signals = make_signals(plan, 20_000)
    outcomes = np.array(record(first, part(signals, 0, 10_000)))
    assert set(outcomes) == {pb.COUNTED, pb.NOT_ADMITTED}
    assert not first.has_work(), "nobody waits"
    for ledger in (first, second):
        ledger.mirror.refresh()
        ledger.quiet.add_waiter(0.999, plan.admit)

    def overtaken(waves, real=schedule.next_estimator):
        monkeypatch.setattr(schedule, "next_estimator", real)
        first.work()
        return real(waves)

    monkeypatch.setattr(schedule, "next_estimator", overtaken)
    second.work()
    late = record(second, part(signals, 10_000, 20_000)).count(pb.COUNTED)
    assert late
    assert second.head.counts == open_ledger(plan).head.counts == ((outcomes == pb.COUNTED).sum() + late, 0)
    assert first.latest.data == second.latest.data


def test_quiet_runs_only_while_someone_waits():
    now = 0.0
    quiet = Quiet(lambda: now)
    now = 5.0
    assert quiet.seconds(0.1) == 0
    quiet.add_waiter(0.5, 0.1)
    now = 7.0
    quiet.add_waiter(0.3, 0.1)  # only the first request to wait starts the clock
    assert quiet.seconds(0.1) == 2
    quiet.restart_timer()
    now = 8.0
    assert (quiet.seconds(0.4), quiet.seconds(0.6)) == (1, 0)
