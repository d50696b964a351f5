import pytest

from made_up import FAMILIES, made_up_plan


@pytest.mark.parametrize(
    ("family", "workers", "keys", "method"),
    [
        ("linear", 5000, {}, "surrogate"),
        ("linear", 5000, {"d": 30, "n": 100}, "waves"),
        ("linear", 5000, {"n": 100, "bits": 48}, "waves"),
        ("linear", 5000, {"faulty": 0.01}, "waves"),
        ("linear", 5000, {"epsilon": 2.0}, "waves"),
        ("linear", 40, {"n": 100}, "surrogate"),
        ("logistic", 5000, {}, "waves"),
        ("logistic", None, {}, "surrogate"),
        ("poisson", 40, {"n": 100}, "waves"),
        ("poisson", 3, {"n": 100}, "surrogate"),
    ],
)
def test_auto_picks_a_method_and_says_why(family, workers, keys, method):
    plan = made_up_plan(family, workers, **keys)
    assert plan.method == method
    assert plan.reason
    assert "\n" not in plan.reason


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("keys", [{}, {"n": 500}, {"epsilon": 2.0}, {"d": 12}])
def test_without_a_downlink_there_is_one_plan(family, keys):
    plan = made_up_plan(family, 5000, downlink=False, **keys)
    assert (plan.method, plan.admit) == ("surrogate", 1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("d", [2, 7, 50, 128])
@pytest.mark.parametrize("n", [1, 3, 1000])
def test_a_fleet_gets_at_most_64_bits_a_coefficient(family, d, n):
    assert made_up_plan(family, 5000, d, n, ridge=0.1).bits <= 64 * d
