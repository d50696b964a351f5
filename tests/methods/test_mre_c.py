"""MRE-C, and the paper's two simpler estimators."""

import msgspec
import numpy as np
import pytest

import fedshot
from fedshot.api import prepare
from fedshot.errors import InputError
from fedshot.inference.pooled import pooled_fit
from fedshot.methods import build_estimator
from fedshot.methods.mre_c.constants import Settings
from fedshot.methods.mre_c.steps import Candidates, vote
from fedshot.methods.planning import first_plan
from fedshot.protocol.estimator import Wave
from fedshot.protocol.noise import Noise
from fedshot.protocol.steps import Fault, encode_rows, find_faults
from fedshot.results.decoding import decode_result
from fedshot.simulation import Experiment, SyntheticFleet, simulate
from fedshot.simulation.on_tables import rehearse_table
from fedshot.uplinks.quantiser import Quantiser
from harness import FLIGHTS
from made_up import (
    covers,
    keys_of,
    kinds,
    made_up_plan,
    made_up_rows,
    numbers,
    rows_of,
    simulated,
    truth,
    waves_of,
)


def error_of(problem, m, n=1, d=2, method="mre-c", instances=12, bits=None, **settings):
    return simulate([Experiment(problem, method, m, n, d, bits, instances, 314, settings)])[0].mean_error


def result_of(fleet, **keys):
    return decode_result(simulated(fleet, **{"method": "mre-c", **keys}))


def fitted(plan, rows):
    """The result, and its largest distance from the pooled fit in its own standard errors."""
    result = decode_result(waves_of(plan, rows, keys_of(rows)))
    pooled, _ = pooled_fit(plan, rows) or (np.nan, None)
    return result, np.abs((numbers(result.estimate) - pooled) / numbers(result.std_error)).max()


def test_a_worked_example_through_the_vote_elimination_and_reconstruction():
    """On [-1, 1] the grid G is -1/2, 0 and 1/2. Around s = 1/2 the tree has these points:

    level 0: 1/2      level 1: 1/4, 3/4      level 2: 1/8, 3/8, 5/8, 7/8
    """
    signals = [
        (1 / 2, [(1 / 2, 3), (1 / 2, 7), (1 / 4, -2)]),  # its second sub-signal is redundant
        (1 / 2, [(1 / 2, 1), (1 / 4, -4), (3 / 8, 1.5)]),
        (1 / 2, [(1 / 2, 2), (1 / 8, -1), (1 / 8, 6)]),  # its third is
        (1 / 2, [(7 / 8, -2), (3 / 8, 1), (1 / 4, -3)]),  # nobody measures 3/4, the parent of 7/8
        (0, [(0, -7), (1 / 4, 5), (-1 / 4, 5)]),  # outvoted
    ]
    # At 1/2: (3 + 1 + 2)/3 = 2. At 1/4: 2 + (-2 - 4 - 3)/3 = -1. At 1/8: -1 - 1. At 3/8: -1 + (1.5 + 1)/2.
    expected = {1 / 2: 2, 1 / 4: -1, 1 / 8: -2, 3 / 8: 0.25}

    draft = SyntheticFleet("logistic", 100, d=1).plan(method="mre-c", bits=200, box=(-1, 1), refine=False)
    channel = Quantiser(widths=[40], scales=[8.0], bounds=[1.0], bounded=True)
    settings = Settings(grid=3, sub_signals=3, chances=[0.25, 0.25, 0.5], scales=[1.0] * 3)
    settings = msgspec.to_builtins(settings) | {"channel": msgspec.to_builtins(channel)}
    estimator = build_estimator(draft.changed(settings=settings))
    # Public noise places a point within its level, so look for workers whose noise suits the example.
    noise = Noise.seeded(0, np.arange(2000, dtype=np.uint64))
    leaves = noise.stream(1).words(3) % 4
    codes, workers = [], []
    for s, parts in signals:
        row, suits = [int(2 * s + 1)], np.ones(2000, bool)
        for slot, (p, delta) in enumerate(parts):
            level = {0: 0, 1 / 4: 1, 1 / 8: 2, 3 / 8: 2}[abs(p - s)]
            suits &= leaves[:, slot] >> (2 - level) == int((p - s + 1 / 2) * 2**level)
            row += [level, 0, int((delta + 8) / 16 * (2**40 - 1))]
        codes.append(row)
        workers.append(np.flatnonzero(suits)[0])
    codes = estimator.layout.unpack(estimator.layout.pack(np.array(codes)))
    tally = estimator.statistic.tally(estimator.uplink, codes, Noise(noise.states[workers]))

    field, estimate = estimator.gradient_field(tally), estimator.statistic.solve([Wave(estimator, tally)])
    assert dict(zip(field.points[:, 0], field.gradients[:, 0], strict=True)) == pytest.approx(expected)
    assert estimate.point == [3 / 8]
    details = estimate.details
    assert details["vote"]["leading"] == [
        {"point": {"x1": 0.5}, "votes": 4},
        {"point": {"x1": 0}, "votes": 1},
    ]
    assert details["sub_signals"] == {"per_worker": 3, "kept": 13, "eliminated": 2}
    assert [(level["filled"], level["nodes"]) for level in details["levels"]] == [(1, 1), (1, 2), (3, 4)]


def test_a_tied_vote_goes_to_the_lowest_grid_point():
    candidates = Candidates(points=np.array([[-0.6], [-0.2], [0.2], [0.6]]), voters=np.array([1.0, 5, 5, 5]))
    assert candidates.points[vote(candidates)] == [-0.2]


@pytest.mark.parametrize("problem", ["ridge", "logistic", "kinked"])
def test_the_error_falls_with_m_for_one_row_workers(problem):
    assert error_of(problem, 64_000) < error_of(problem, 2000) / 2.5


def test_the_error_falls_with_m_when_the_vote_has_several_candidates():
    assert result_of(SyntheticFleet("poisson", 1000, n=200)).details["vote"]["candidates"] > 1
    assert error_of("poisson", 1600, 200, instances=6) < error_of("poisson", 100, 200) / 2


def test_the_error_falls_with_the_budget():
    errors = [error_of("ridge", 5000, bits=bits) for bits in (5, 12, 200)]
    assert errors[0] > 2 * errors[1] > 4 * errors[2]


def test_the_grid_rule_improves_with_m_and_the_refinement_beats_it():
    coarse, fine = (error_of("ridge", m, refine=False) for m in (3000, 100_000))
    assert coarse > 2 * fine > 4 * error_of("ridge", 100_000)
    result = result_of(SyntheticFleet("ridge", 3000), refine=False)
    assert result.estimate == result.details["grid_estimate"] != result.details["refined_estimate"]


def test_the_gradient_field_approaches_the_true_one():
    def error(m):
        fleet = SyntheticFleet("ridge", m)
        (wave,) = simulated(fleet, method="mre-c")
        field = fedshot.build_estimator(wave.plan).gradient_field(wave.tally)
        return np.linalg.norm(field.gradients - 1.1 * (field.points - fleet.minimiser), axis=1).mean()

    assert error(500_000) < min(error(5000) / 3, 0.02)


@pytest.mark.parametrize("problem", ["ridge", "logistic"])
def test_the_number_of_workers_need_not_be_known(problem):
    assert error_of(problem, 20_000, bits=29, workers=None) < 2 * error_of(problem, 20_000, bits=29)


def test_the_papers_constants_give_the_vote_alone_and_say_so():
    result = result_of(SyntheticFleet("ridge", 200, n=2000, seed=3), constants="paper", bits=80)
    assert len(result.details["levels"]) == 1
    assert result.details["vote"]["grid_points"] == 5**2  # spaced by about log(mn)/√n = 0.29
    assert result.details["sub_signals"]["per_worker"] == 3  # ⌈80/(2·log₂ 400,000)⌉
    assert result.estimate == result.details["vote"]["leading"][0]["point"]
    assert "too-coarse" in kinds(result)


@pytest.mark.parametrize("family", ["linear", "logistic", "poisson", "huber"])
@pytest.mark.parametrize(("d", "ridge"), [(2, 0.0), (3, 0.5), (4, 0.0)])
def test_every_family_matches_the_pooled_fit(family, d, ridge):
    plan = made_up_plan(family, 5000, d, 4, method="mre-c", bits=80 * d, ridge=ridge)
    result, distance = fitted(plan, made_up_rows(family, 5000, 0, d, 4))
    assert result.reliable
    assert distance < 3


def unlike_workers(counts, slopes):
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(counts.sum()), rng.standard_normal(counts.sum())])
    return rows_of(x, np.repeat(slopes, counts) * x[:, 1] + 0.3 * rng.standard_normal(len(x)), counts)


@pytest.mark.parametrize("declared", [1, 5])
def test_workers_count_in_proportion_to_their_rows(declared):
    rows = unlike_workers(np.tile([1, 9], 2000), np.tile([-1, 1], 2000))
    result, distance = fitted(made_up_plan("linear", 4000, 2, declared, method="mre-c", ridge=1.0), rows)
    assert result.estimate["x1"] == pytest.approx(0.8 / 2, abs=0.05)
    assert distance < 3


def test_outvoted_workers_still_count():
    rows = unlike_workers(np.full(600, 200), np.tile([0.9, 0.9, -0.6], 200))
    result, distance = fitted(made_up_plan("linear", 600, 2, 200, method="mre-c", bits=128), rows)
    assert result.details["vote"]["leading"][0]["point"]["x1"] > 0.7
    assert result.estimate["x1"] == pytest.approx(0.4, abs=0.03)
    assert distance < 1


def test_a_split_vote_is_not_reliable_where_gradients_cannot_be_extended():
    rows = unlike_workers(np.full(300, 400), np.tile([1.5, 0, -1.5], 100))
    result, _ = fitted(made_up_plan("huber", 300, 2, 400, method="mre-c", bits=128), rows)
    assert {"split-vote", "edge-of-cube"} & set(kinds(result))


@pytest.mark.parametrize("family", ["linear", "huber"])
def test_a_few_large_workers_far_from_the_rest_are_counted_or_reported(family):
    large = np.arange(500) % 50 == 0
    rows = unlike_workers(np.where(large, 5000, 200), np.where(large, -1.0, 0.6))
    result, distance = fitted(made_up_plan(family, 500, 2, 296, method="mre-c"), rows)
    assert (result.reliable and distance < 3) if family == "linear" else "split-vote" in kinds(result)


def test_a_large_penalty_does_not_drown_the_intercept():
    plan = made_up_plan("linear", 4000, 2, method="mre-c", ridge=1e6)
    result, _ = fitted(plan, made_up_rows("linear", 4000, 0, 2))
    assert numbers(result.estimate) == pytest.approx([0.3, 0], abs=0.08)
    assert result.reliable


def test_rows_sorted_by_their_outcome_bias_nothing():
    rows = made_up_rows("linear", 400, 0, 2, 200)
    order = np.lexsort((rows.columns["response"], np.repeat(np.arange(400), 200)))
    plan = made_up_plan("linear", 400, 2, 200, method="mre-c", bits=128)
    result, distance = fitted(plan, rows_of(rows.x[order], rows.columns["response"][order], rows.counts))
    assert result.details["vote"]["grid_points"] > 1
    assert distance < 3


@pytest.mark.parametrize("refine", [True, False])
@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_a_minimiser_outside_the_box_is_not_reported_as_a_fit(family, refine):
    plan = made_up_plan(family, 20_000, 2, method="mre-c", radius=0.2, refine=refine)
    assert "edge-of-box" in kinds(fitted(plan, made_up_rows(family, 20_000, 0, 2))[0])


def test_collinear_terms_are_named():
    rows = made_up_rows("linear", 5000, 0)
    rows.x[:, 2] = rows.x[:, 1]
    result, _ = fitted(made_up_plan("linear", 5000, method="mre-c"), rows)
    (finding,) = (finding for finding in result.findings if finding.kind == "collinear")
    assert ": x1, x2;" in finding.message
    assert not result.reliable


def test_clipping_is_counted():
    rows = made_up_rows("linear", 2000, 0, 2)
    rows.columns["response"][:100] = 1e9
    result, _ = fitted(made_up_plan("linear", 2000, 2, method="mre-c"), rows)
    assert [finding.message[:5] for finding in result.findings if finding.kind == "clipping"] == ["5% of"]
    assert not result.reliable


@pytest.mark.parametrize(("m", "d", "advice"), [(10**6, 7, "waves"), (20, 5, "surrogate")])
def test_a_tree_that_the_fleet_cannot_fill_is_refused(m, d, advice):
    with pytest.raises(InputError, match=advice):
        SyntheticFleet("ridge", m, d=d).plan(method="mre-c")


@pytest.mark.parametrize("m", [100, 10**4, 10**5, 10**6])
def test_a_level_below_the_leaves_is_impossible(m):
    fleet = SyntheticFleet("logistic", m)
    estimator = build_estimator(fleet.plan(method="mre-c"))
    payloads = encode_rows(estimator, fleet.rows(0, 2), fleet.keys(0, 2))
    payloads[1, 0] |= 0xE0
    assert find_faults(estimator, payloads).tolist() == [Fault.NONE, Fault.IMPOSSIBLE_FIELD]


@pytest.mark.parametrize(
    "change",
    [
        {"chances": [1 / 40] * 40, "scales": [1.0] * 40},
        {"chances": [0.5, 0.1], "scales": [1.0, 1.0]},
        {"scales": [1.0]},
        {"sub_signals": 10**9},
        {"grid": 10**6},
    ],
)
def test_a_plan_with_absurd_settings_is_refused(change):
    plan = SyntheticFleet("ridge", 1000).plan(method="mre-c", bits=10**6)
    with pytest.raises(InputError, match="not a valid plan"):
        build_estimator(msgspec.structs.replace(plan, settings=plan.settings | change))


@pytest.mark.parametrize(("problem", "method", "n"), [("ridge", "mre-c", 1), ("huber", "average", 50)])
def test_private_signals_decode_without_bias(problem, method, n):
    fleet = SyntheticFleet(problem, 200_000 // n, n)
    private, plain = result_of(fleet, method=method, epsilon=2.0), result_of(fleet, method=method)
    errors = numbers(private.std_error)
    assert (np.abs(numbers(private.estimate) - fleet.minimiser) < 3.5 * errors).all()
    assert (3 * numbers(plain.std_error) < errors).all()
    assert errors.max() < 0.2


@pytest.mark.parametrize("worker_column", [None, "tailnum"])
def test_the_flights_line_is_within_ten_minutes_of_the_pooled_one(worker_column):
    keys = {"method": "mre-c", "bits": 96, "worker_column": worker_column}
    plan, table = prepare("air_time ~ distance", FLIGHTS, keys)
    pooled = pooled_fit(plan, table.rows)[0]
    for seed in range(20):
        own = first_plan(msgspec.structs.replace(plan.study, seed=seed), plan.formula)
        result = rehearse_table(own, table.rows, table.ids)
        assert np.abs([[1, 500], [1, 2000]] @ (numbers(result.estimate) - pooled)).max() < 10
        assert result.reliable


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "limits"), [("ridge", (0.023, 0.0065, 0.0021)), ("logistic", (0.057, 0.018, 0.0063))]
)
def test_the_error_is_under_half_that_of_the_authors_code(problem, limits):
    for m, bits, limit in zip((10**4, 10**5, 10**6), (27, 34, 40), limits, strict=True):
        assert error_of(problem, m, bits=bits, instances=20) <= limit


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "m", "n"),
    [("ridge", 5000, 1), ("logistic", 5000, 1), ("poisson", 200, 200)],
)
def test_intervals_cover_at_their_stated_rate(problem, m, n):
    (summary,) = simulate([Experiment(problem, "mre-c", m, n, instances=600, seed=314)])
    assert 0.93 <= summary.coverage <= (0.97 if problem == "ridge" else 0.99)  # the others include bounds


def test_a_fleet_too_small_to_resolve_a_kink_covers_or_is_flagged():
    fleets = [SyntheticFleet("kinked", 300, 200, instance=instance) for instance in range(40)]
    results = [(result_of(fleet), fleet.minimiser) for fleet in fleets]
    covered = [covers(result, minimiser) for result, minimiser in results if result.reliable]
    assert np.sum(np.logical_not(covered)) <= 0.08 * 2 * len(fleets)
    assert "approximate-errors" not in kinds(result_of(SyntheticFleet("ridge", 5000)), fatal=False)


def test_the_mean_of_minimisers_stalls_and_says_so():
    assert error_of("ridge", 50_000, 10, method="average", instances=3) > 4 * error_of(
        "ridge", 50_000, 10, instances=3
    )
    for method in ("average", "one-bit"):
        assert "local-bias" in kinds(fedshot.fit("air_time ~ distance", FLIGHTS, method=method).result)


def test_the_mean_of_minimisers_is_reliable_only_for_large_workers_that_are_alike():
    plan = made_up_plan("linear", 30, 2, 2000, method="average")
    alike, distance = fitted(plan, made_up_rows("linear", 30, 0, 2, 2000))
    assert alike.reliable
    assert distance < 1
    assert numbers(alike.estimate) == pytest.approx(truth(2), abs=0.03)
    unlike, _ = fitted(plan, unlike_workers(np.tile([500, 3500], 15), np.tile([-0.3, 0.3], 15)))
    assert "local-bias" in kinds(unlike)


def test_one_bit_is_set_with_the_papers_probability():
    fleet, copies = SyntheticFleet("ridge", 1, n=20), 40_000
    plan, rows = fleet.plan(method="one-bit", bits=64), fleet.rows(0, 1)
    own = np.linalg.solve(rows.x.T @ rows.x / 20 + 0.1 * np.eye(2), rows.x.T @ rows.columns["response"] / 20)
    estimator = build_estimator(plan)
    payloads = encode_rows(estimator, rows.select(np.zeros(copies, int)), fleet.keys(0, copies))
    assert estimator.layout.bits == 2
    # The box is [0, 1].
    assert np.unpackbits(payloads, axis=1)[:, :2].mean(axis=0) == pytest.approx(own, abs=0.01)


def test_one_bit_improves_with_m_and_n_together():
    small, large = (error_of("logistic", size, size, method="one-bit", instances=8) for size in (25, 400))
    assert large < small / 2.5
