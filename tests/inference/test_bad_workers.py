"""Fleets in which some workers send valid payloads that no rows would give."""

import numpy as np
import pytest

from fedshot.methods import build_estimator
from fedshot.protocol.driver import run_waves
from fedshot.protocol.estimator import Wave
from fedshot.protocol.steps import encode_rows, tally_payloads
from fedshot.results.decoding import decode_result
from made_up import keys_of, kinds, made_up_plan, made_up_rows, numbers, truth, waves_of

WORKERS = 100_000
STUDIES = [
    ("linear", {"method": "surrogate"}),
    ("linear", {"method": "waves"}),
    ("logistic", {"method": "waves"}),
    ("logistic", {"method": "surrogate"}),
    ("logistic", {"method": "mre-c"}),
    ("logistic", {"epsilon": 4.0}),
]


def extreme_codes(estimator, rng, count):
    """Codes at the ends or the middle of each field, with every exponent. Worst cases are among these."""
    sizes = estimator.layout.sizes
    codes = rng.choice([0, 0.5, 1], (count, len(sizes)), p=[0.4, 0.2, 0.4]) * (sizes - 1)
    codes = np.where(sizes <= 16, rng.integers(0, sizes, codes.shape), codes).astype(np.int64)
    return codes[~estimator.uplink.impossible(codes)]


@pytest.mark.parametrize(("family", "keys"), STUDIES)
@pytest.mark.parametrize("tries", [12, pytest.param(150, marks=pytest.mark.slow)])
def test_one_signal_moves_the_estimate_less_than_a_standard_error_or_is_flagged(family, keys, tries):
    rows, rng = made_up_rows(family, WORKERS, 0, d=2), np.random.default_rng(tries)
    waves = waves_of(made_up_plan(family, WORKERS, d=2, **keys), rows, keys_of(rows))
    clean = decode_result(waves)
    assert clean.reliable
    largest = int(np.argmax([wave.tally.workers for wave in waves]))
    estimator, tally = waves[largest].estimator, waves[largest].tally
    for codes in extreme_codes(estimator, rng, tries):
        key = rng.integers(0, 2**64, 1, np.uint64)
        waves[largest] = Wave(
            estimator, tally + tally_payloads(estimator, estimator.layout.pack(codes[None]), key)
        )
        result = decode_result(waves)
        moved = np.abs(numbers(result.estimate) - numbers(clean.estimate)) / numbers(clean.std_error)
        assert moved.max() < 1 or not result.reliable


def with_random_payloads(plan, rows, bad, seed):
    keys, rng = keys_of(rows, seed), np.random.default_rng(seed)
    turns = plan.noise(keys).turns()

    def collect(estimator, low):
        workers = np.flatnonzero((low <= turns) & (turns < estimator.plan.admit))
        payloads = encode_rows(estimator, rows.select(workers), keys[workers])
        codes = rng.integers(0, estimator.layout.sizes, (len(workers), len(estimator.layout.sizes)))
        faulty = (workers < bad) & ~estimator.uplink.impossible(codes)
        payloads[faulty] = estimator.layout.pack(codes[faulty])
        return tally_payloads(estimator, payloads, keys[workers])

    return decode_result(run_waves(build_estimator(plan), collect))


def errors(family, keys, bad, seeds):
    rows = (made_up_rows(family, WORKERS, seed, d=2) for seed in range(seeds))
    plan = made_up_plan(family, WORKERS, d=2, **keys)
    results = [with_random_payloads(plan, own, bad, seed) for seed, own in enumerate(rows)]
    return np.array([np.linalg.norm(numbers(result.estimate) - truth(2)) for result in results]), results


@pytest.mark.parametrize("family", ["linear", "logistic", "poisson"])
def test_a_study_that_expects_faulty_workers_keeps_its_accuracy(family):
    clean, _ = errors(family, {}, 0, 4)
    robust, results = errors(family, {"faulty": 0.01}, WORKERS // 100, 4)
    assert robust.mean() < 1.5 * clean.mean()
    assert all(result.reliable for result in results)


@pytest.mark.parametrize(("family", "keys"), STUDIES[:-1])
@pytest.mark.parametrize("faulty", [0.0, 0.01])
def test_random_payloads_never_give_a_wrong_result_that_looks_right(family, keys, faulty):
    _, (clean,) = errors(family, keys, 0, 1)
    (error,), (result,) = errors(family, keys | {"faulty": faulty}, WORKERS // 100, 1)
    assert error < 3 * np.linalg.norm(numbers(clean.std_error)) or not result.reliable


def test_the_robust_decode_leaves_out_the_groups_of_a_few_wild_workers():
    keys = {"method": "surrogate", "faulty": 0.001}
    (clean,), _ = errors("linear", keys, 0, 1)
    (error,), (result,) = errors("linear", keys, 20, 1)
    assert "outlying-groups" in kinds(result, fatal=False)
    assert error < 2 * clean + 0.005
