"""What every method promises, whatever it computes."""

import functools

import msgspec
import numpy as np
import pytest

from fedshot.errors import InputError
from fedshot.methods import METHODS, build_estimator
from fedshot.models.rows import Rows
from fedshot.protocol.driver import rehearse
from fedshot.protocol.estimator import Wave
from fedshot.protocol.plan import Plan
from fedshot.protocol.steps import encode_rows, find_faults, tally_payloads
from fedshot.protocol.tally import Tally
from fedshot.results.decoding import decode_result
from fedshot.simulation import SyntheticFleet
from fedshot.simulation.passes import send_signals
from fedshot_server import Aggregator
from fedshot_worker import Fleet

FLEETS = {
    "one-row": SyntheticFleet("ridge", 3000),
    "few-rows": SyntheticFleet("logistic", 600, n=5, d=3, seed=1),
    "many-rows": SyntheticFleet("poisson", 150, n=200),
    "sites": SyntheticFleet("huber", 30, n=100),
}
BITS = 400

every_method = pytest.mark.parametrize("method", METHODS)
every_fleet = pytest.mark.parametrize("fleet", FLEETS.values(), ids=FLEETS)


@functools.cache
def study_of(method, fleet):
    return send_signals(fleet, fleet.plan(method=method, bits=BITS, patience=0.3))


def signals_of(method, fleet):
    """The whole fleet's answers to the study's last plan."""
    estimator, keys = build_estimator(study_of(method, fleet)[-1].plan), fleet.keys(0, fleet.m)
    return estimator, encode_rows(estimator, fleet.rows(0, fleet.m), keys), keys


@every_method
@every_fleet
def test_every_worker_sends_one_valid_signal_within_the_budget(method, fleet):
    estimator, payloads, _ = signals_of(method, fleet)
    assert not np.unpackbits(payloads, axis=1)[:, BITS:].any()
    assert payloads.shape[1] <= BITS // 8
    assert not find_faults(estimator, payloads).any()
    assert sum(wave.tally.workers for wave in study_of(method, fleet)) == fleet.m


@every_method
def test_a_budget_is_kept_or_refused_with_the_smallest_that_works(method):
    fleet = FLEETS["one-row"]
    with pytest.raises(InputError, match="smallest that works") as refusal:
        fleet.plan(method=method, bits=1)
    smallest = int(str(refusal.value).split("smallest that works is ")[1].split()[0].rstrip(";,"))
    for bits in (*range(smallest, smallest + 12), 63, 64, 65, 1000):
        result = decode_result(send_signals(fleet, fleet.plan(method=method, bits=bits)))
        assert result.max_payload_bits <= bits
        assert np.isfinite(list(result.estimate.values())).all()


@every_method
@every_fleet
def test_a_worker_alone_sends_the_same_bytes_as_in_a_batch(method, fleet):
    estimator, _, keys = signals_of(method, fleet)
    whole = fleet.rows(0, 30)
    counts = np.random.default_rng(0).choice([1, (fleet.n + 1) // 2, fleet.n], 30)
    kept = (np.arange(fleet.n) < counts[:, None]).ravel()
    rows = Rows(whole.x[kept], whole.y[kept], counts)
    together = encode_rows(estimator, rows, keys[:30])
    for worker in range(30):
        alone = encode_rows(estimator, rows.select(np.array([worker])), keys[[worker]])
        assert alone.tobytes() == together[worker].tobytes()


@every_method
@every_fleet
def test_order_and_merging_change_nothing(method, fleet):
    estimator, payloads, keys = signals_of(method, fleet)
    whole, rng = tally_payloads(estimator, payloads, keys), np.random.default_rng(1)
    parts = np.split(rng.permutation(fleet.m), [1, 2, 9, fleet.m // 2])
    tallies = [tally_payloads(estimator, payloads[part], keys[part]) for part in parts]
    earlier = study_of(method, fleet)[:-1]
    for merged in Tally.merge(tallies), sum(tallies[::-1], Tally.empty()), Tally.from_bytes(whole.to_bytes()):
        assert merged == whole
        results = [decode_result([*earlier, Wave(estimator.plan, tally)]) for tally in (merged, whole)]
        assert results[0] == results[1]


@every_method
@pytest.mark.parametrize("workers", [1, 2, 5])
def test_a_few_signals_give_a_finite_result_that_is_not_called_reliable(method, workers):
    fleet = FLEETS["few-rows"]
    estimator = build_estimator(fleet.plan(method=method, bits=BITS))
    keys = fleet.keys(0, workers)
    tally = tally_payloads(estimator, encode_rows(estimator, fleet.rows(0, workers), keys), keys)
    result = decode_result([Wave(estimator.plan, tally)])
    assert np.isfinite(list(result.estimate.values())).all()
    assert not result.reliable


@every_method
@every_fleet
def test_a_reliable_result_is_near_the_minimiser(method, fleet):
    result = decode_result(study_of(method, fleet))
    errors = np.abs(list(result.estimate.values()) - fleet.minimiser)
    assert result.reliable or method in ("average", "one-bit") or fleet.n > 1
    assert (errors < 4 * np.array(list(result.std_error.values()))).all() or not result.reliable


@every_method
def test_a_plan_with_other_settings_is_refused(method):
    plan = FLEETS["one-row"].plan(method=method, bits=BITS)
    wider = SyntheticFleet("ridge", 3000, d=3).plan(method=method, bits=BITS)
    for settings in ({}, {**plan.settings, "surprise": 1}, wider.settings):
        with pytest.raises(InputError, match="not a valid plan"):
            build_estimator(Plan.from_bytes(msgspec.structs.replace(plan, settings=settings).data))


@every_method
@every_fleet
def test_the_simulator_and_a_rehearsal_agree(method, fleet):
    waves = study_of(method, fleet)
    rehearsed = rehearse(waves[0].plan, fleet.rows(0, fleet.m), fleet.keys(0, fleet.m))
    assert [wave.tally for wave in rehearsed] == [wave.tally for wave in waves]


@every_method
def test_the_grpc_path_and_the_simulator_agree(method, tmp_path):
    fleet = FLEETS["few-rows"]
    waves, rows = study_of(method, fleet), fleet.rows(0, fleet.m)
    ids = np.repeat(fleet.ids(0, fleet.m), fleet.n).astype(str)
    table = {"id": ids, "y": rows.y, **dict(zip(fleet.model.names, rows.x.T, strict=True))}
    with Aggregator(waves[0].plan, tmp_path / "state.db", "127.0.0.1:0") as aggregator:
        Fleet(table, aggregator.address, worker_column="id").send(processes=1).raise_if_refused()
        served = aggregator.result()
    simulated = decode_result(waves)
    assert served.workers == fleet.m
    if len(waves) == 1:
        assert served.estimate == simulated.estimate
        assert served.std_error == simulated.std_error
    else:  # which wave a worker answers depends on when it asks
        for name, value in simulated.estimate.items():
            assert served.estimate[name] == pytest.approx(value, abs=0.5 * simulated.std_error[name])
