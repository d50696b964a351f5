import math
from collections import Counter

import msgspec
import numpy as np
import pytest
from scipy.stats import beta

from fedshot.errors import InputError
from fedshot.inference.pooled import pooled_fit
from fedshot.methods import METHOD_NAMES, build_estimator
from fedshot.models.rows import Batch
from fedshot.protocol import steps
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.uplinks import locally_private
from fedshot.uplinks.randomised_response import randomise
from fedshot.uplinks.sampler import Sampler
from made_up import (
    FAMILIES,
    covers,
    fitted,
    kinds,
    made_up_plan,
    made_up_rows,
    numbers,
    plain_codes,
    replaced,
    rows_of,
    truth,
)

EPSILON = 2.0
REPEATS = 20_000
PRIVATE = [(method, family) for method in METHOD_NAMES for family in FAMILIES[:2]]


def with_three_fields(plan):
    """At so small an epsilon a signal has one field. Three show how the budget is shared."""
    return Plan.from_bytes(plan.data.replace(b'"picks":1,', b'"picks":3,'))


def neighbours(estimator):
    """One worker's key, and two rows for it whose plain signals differ in every field."""
    family, rng = estimator.plan.study.family, np.random.default_rng(0)
    keys, fields = rng.integers(0, 2**64, 4000, np.uint64), estimator.layout.sizes > 1
    rows = [made_up_rows(family, 4000, seed) for seed in (1, 2)]
    batches = [
        Batch(own.x[:, None] * [1, 2, 2], {"response": own.columns["response"][:, None]}) for own in rows
    ]
    one, other = (plain_codes(estimator, b, keys) for b in batches)
    worker = (one != other)[:, fields].sum(axis=1).argmax()
    assert (one != other)[worker, fields].all()
    same = np.full(REPEATS, worker)
    return keys[same], [
        Batch(batch.x[same], {"response": batch.columns["response"][same]}) for batch in batches
    ]


def audited_loss(estimator, keys, batches):
    """A lower confidence bound on the privacy loss, from how often each payload comes out of each input."""
    seen = []
    for seed, batch in enumerate(batches):
        private = Noise.seeded(seed, np.arange(REPEATS, dtype=np.uint64))
        seen.append(Counter(map(bytes, steps.encode_batch(estimator, batch, keys, private))))
    counts = np.array([[own[payload] for payload in seen[0] | seen[1]] for own in seen])
    least = np.nan_to_num(beta.ppf(1e-5, counts, REPEATS - counts + 1))
    most = np.nan_to_num(beta.ppf(1 - 1e-5, counts + 1, REPEATS - counts), nan=1)
    return math.log((least / most[::-1]).max())


@pytest.mark.parametrize(("method", "family"), PRIVATE)
def test_an_audit_finds_no_loss_above_epsilon_unless_a_field_lacks_noise(method, family, monkeypatch):
    plan = made_up_plan(family, 100_000, method=method, epsilon=EPSILON, bits=32)
    for estimator in map(build_estimator, (plan, with_three_fields(plan))):
        keys, batches = neighbours(estimator)
        assert 0.7 * EPSILON < audited_loss(estimator, keys, batches) <= EPSILON

        for field in np.flatnonzero(estimator.layout.sizes > 1):

            def leaky(codes, *rest, field=field):
                noised = randomise(codes, *rest)
                noised[:, field] = codes[:, field]
                return noised

            with monkeypatch.context() as patch:
                patch.setattr(locally_private, "randomise", leaky)
                assert audited_loss(estimator, keys, batches) > EPSILON


def test_a_plan_cannot_get_plain_signals_while_it_states_an_epsilon():
    plain = made_up_plan("linear", 100_000, method="surrogate", bits=10)
    plan = Plan.from_bytes(msgspec.json.encode(replaced(plain, study=replaced(plain.study, epsilon=EPSILON))))
    with pytest.raises(InputError, match="not a valid plan"):
        build_estimator(plan)


def test_a_plan_cannot_get_less_noise_or_a_plain_vote_while_it_states_an_epsilon():
    honest = made_up_plan("linear", 100_000, method="mre-c", epsilon=EPSILON, bits=32)
    channel = honest.settings["channel"] | {"epsilon": 50.0}
    estimator = build_estimator(honest.changed(settings=honest.settings | {"grid": 2, "channel": channel}))
    assert (estimator.layout.sizes > 1).sum() == 2
    assert audited_loss(estimator, *neighbours(estimator)) <= EPSILON


def test_a_row_count_that_takes_a_share_of_epsilon_biases_nothing():
    """With a ridge penalty and several rows, the `box` form has that field too."""
    plan = made_up_plan("logistic", 60_000, d=2, n=2, method="surrogate", epsilon=8.0, ridge=0.3)
    rows = made_up_rows("logistic", 60_000, 0, d=2, n=2)
    result = fitted(plan, rows)
    assert (
        np.abs(numbers(result.estimate) - pooled_fit(plan, rows)[0]) < 3 * numbers(result.std_error)
    ).all()
    assert numbers(result.std_error).max() < 0.05


def test_real_workers_do_not_draw_their_noise_from_the_plan():
    estimator = build_estimator(made_up_plan("logistic", 1000, epsilon=1.0))
    rows, keys = made_up_rows("logistic", 1000, 0), np.arange(1000, dtype=np.uint64)
    assert (steps.encode_rows(estimator, rows, keys) != steps.encode_rows(estimator, rows, keys)).mean() > 0.2


@pytest.mark.parametrize("epsilon", [0.5, 4.0, 20.0])
def test_the_sampler_is_unbiased_and_knows_its_variance(epsilon):
    sampler = Sampler.within(
        32, np.array([1.0, 2.0, 4.0]), weights=np.array([1.0, 2.0, 4.0]), epsilon=epsilon
    )
    keys, vector = np.arange(400_000, dtype=np.uint64), np.array([0.28, -0.57, 1.13])
    public, private = Noise.seeded(0, keys), Noise.seeded(1, keys)
    codes = sampler.encode(np.tile(vector, (len(keys), 1)), public)
    values, clipped = sampler.decode(randomise(codes, np.array(sampler.sizes), epsilon, private), public)
    assert (np.abs(values.mean(axis=0) - vector) < 4 * np.sqrt(sampler.variances / len(keys))).all()
    assert values.var(axis=0) == pytest.approx(sampler.variances, rel=0.5)
    assert abs(clipped.mean()) < 4 * clipped.std() / len(keys) ** 0.5


def test_the_result_states_the_guarantee_and_what_the_bounds_change():
    plan, rows = made_up_plan("linear", 50_000, epsilon=4.0), made_up_rows("linear", 50_000, 0)
    result = fitted(plan, rows)
    assert result.reliable
    assert "epsilon 4" in result.privacy
    assert "weighted" in kinds(result, fatal=False)
    wild = rows_of(rows.x, rows.columns["response"] + 300 * (np.arange(50_000) % 8 == 0), rows.counts)
    assert "clipping" in kinds(fitted(plan, wild))


def test_too_few_workers_for_an_epsilon_are_named():
    result = fitted(made_up_plan("logistic", 500, epsilon=0.5), made_up_rows("logistic", 500, 0))
    assert "too-few-signals" in kinds(result)
    assert result.std_error is None


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_private_intervals_cover_and_errors_fall_as_the_root_of_the_fleet(family):
    errors = []
    for workers, studies in [(20_000, 400), (320_000, 40)]:
        plan = made_up_plan(family, workers, epsilon=4.0)
        results = [fitted(plan, made_up_rows(family, workers, seed), seed) for seed in range(studies)]
        errors.append(np.mean([np.linalg.norm(numbers(result.estimate) - truth(3)) for result in results]))
        if studies > 100:
            coverage = np.mean([covers(result, truth(3)) for result in results])
            assert 0.93 <= coverage <= 0.975
    slope = math.log(errors[1] / errors[0]) / math.log(16)
    print(f"{family}: coverage {coverage:.3f}, slope {slope:.2f}")
    assert slope < -0.43
