"""A slice of benchmarks/verdict.py, and the multi-site tables with studies that were written by hand."""

import pandas as pd
import pytest

import fedshot
from fedshot_server import combine
from fedshot_worker import encode
from harness import shared
from made_up import kinds, numbers
from verdict import by_hand, judge_seed

SEEDS = range(2_000_000, 2_000_060)
MODELS = [
    ("pda_covid", "site", "logistic", "death ~ age + sex + lab"),
    ("medpar", "provnum", "logistic", "died ~ white + hmo + age80 + los + C(type)"),
    ("contraception", "district", "logistic", "y ~ age + urban + C(livch)"),
    ("indo_rct", "site", "logistic", "y ~ rx + age + risk + gender"),
    ("respiratory", "center", "logistic", "outcome ~ treat + sex + age + baseline"),
    ("pda_latte30", "site", "logistic", "outcome_AD_value ~ ."),
    ("opt", "Clinic", "linear", "Birthweight ~ Group + Age + BMI + htn + dm"),
    ("pda_los", "site", "linear", "los ~ age + sex + lab"),
]


def test_no_awkward_study_is_wrong_and_reliable_and_most_right_ones_are_reliable():
    outcomes = [outcome for outcome in map(judge_seed, SEEDS) if outcome.kind != "refused"]
    assert [outcome for outcome in outcomes if outcome.wrong and outcome.reliable] == []
    right = [outcome.reliable for outcome in outcomes if not outcome.wrong]
    assert len(right) >= 40
    assert sum(right) >= 0.9 * len(right)


def rounds_by_hand(name, site, family, formula):
    """Each round's result from the sites' own signals, and the pooled fit."""
    table = pd.read_csv(shared("sites") / f"{name}.csv")
    formula = formula.replace("~ .", "~ " + " + ".join(table.columns[2:]))
    drafted = fedshot.draft_study(table, formula, family=family, worker_column=site, downlink=False)
    plan, results = fedshot.plan_study(by_hand(drafted)), []
    for _ in range(2):
        results.append(combine(plan, [encode(rows, str(id), plan) for id, rows in table.groupby(site)]))
        plan = fedshot.next_plan(plan, results[-1])
    return results, fedshot.fit(drafted, table).compared


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model[0])
def test_sites_are_right_after_one_round_and_exact_after_two(model):
    (first, second), reference = rounds_by_hand(*model)
    pooled, errors = numbers(reference.pooled), numbers(reference.pooled_std_error)
    assert first.reliable, first.findings
    assert (abs(numbers(first.estimate) - pooled) < errors).all()
    assert (numbers(first.std_error) > 0.9 * errors).all()
    assert (first.rows, first.dropped) == (reference.rows, reference.dropped)

    assert (second.round, second.findings) == (2, [])
    assert (abs(numbers(second.estimate) - pooled) < 0.02 * errors).all()
    assert numbers(second.std_error) == pytest.approx(errors, rel=0.02)


@pytest.mark.parametrize("model", MODELS[1:3], ids=lambda model: model[0])
def test_many_small_sites_have_the_pooled_errors_in_one_round(model):
    (first, _), reference = rounds_by_hand(*model)
    assert first.findings == []
    assert first.std_error == pytest.approx(reference.pooled_std_error, rel=0.12)


def test_a_site_of_three_rows_with_no_events_separates_its_own_term():
    results, reference = rounds_by_hand("indo_rct", "site", "logistic", "y ~ rx + age + risk + gender + site")
    assert [kinds(result) for result in results] == [{"separation"}] * 2
    assert reference.pooled is None
