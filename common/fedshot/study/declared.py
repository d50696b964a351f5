"""What follows from a study's declared ranges, centres, spreads and levels.

A study says nothing that relates two columns, so here they are taken as independent of each other.
"""

from typing import NamedTuple

import numpy as np

from fedshot.arrays import Floats
from fedshot.errors import InputError
from fedshot.models import find_family
from fedshot.models.rows import Batch
from fedshot.study.keys import Study
from fedshot.study.terms import ExpandedFormula, Factor


class Marginal(NamedTuple):
    """The distribution of one factor."""

    low: float
    high: float
    mean: float
    spread: float  # the standard deviation


def marginal(study: Study, factor: Factor) -> Marginal:
    if factor.level is not None:
        share = level_shares(study, factor.variable)[factor.level]
        return Marginal(low=0.0, high=1.0, mean=share, spread=(share * (1 - share)) ** 0.5)
    column = study.columns.get(factor.variable)
    if column is None or column.range is None:
        raise InputError(f"the study gives no range for {factor.variable!r}; add it under [columns]")
    # What is not declared is that of a uniform distribution over the range.
    low, high = column.range
    mean = (low + high) / 2 if column.centre is None else column.centre
    spread = (high - low) / 12**0.5 if column.spread is None else column.spread
    return Marginal(low=low, high=high, mean=mean, spread=spread)


def level_shares(study: Study, variable: str) -> dict[str, float]:
    column = study.columns[variable]
    levels = column.levels or ()
    counts = np.maximum(column.counts or [1] * len(levels), 1)
    return dict(zip(levels, (counts / counts.sum()).tolist(), strict=True))


def term_means(study: Study, formula: ExpandedFormula) -> Floats:
    """E[x] of the design matrix."""
    return np.array([np.prod([marginal(study, f).mean for f in term.factors]) for term in formula.terms])


def second_moments(study: Study, formula: ExpandedFormula) -> Floats:
    """E[x·xᵀ] of the design matrix: for independent variables, the product of a matrix for each."""
    moments = np.ones((len(formula.terms),) * 2)
    by_term = [{_source(factor): factor for factor in term.factors} for term in formula.terms]
    for variable, is_numeric in dict.fromkeys(source for factors in by_term for source in factors):
        # Each term's factor from this variable. A term that has none has the constant 1.
        factors = [factors.get((variable, is_numeric)) for factors in by_term]
        marginals = [marginal(study, factor) if factor else Marginal(1, 1, 1, 0) for factor in factors]
        means = np.array([own.mean for own in marginals])
        if is_numeric:
            spreads = np.array([own.spread for own in marginals])
            moments *= np.outer(means, means) + np.outer(spreads, spreads)
        else:  # two indicators of one column are never 1 together, unless they are the same
            compatible = [[not (one and other) or one == other for other in factors] for one in factors]
            moments *= np.minimum.outer(means, means) * compatible
    return moments


def term_ranges(study: Study, formula: ExpandedFormula) -> tuple[Floats, Floats]:
    """The lowest and highest value of each column of the design matrix."""
    ranges = []
    for term in formula.terms:
        low = high = 1.0
        for own in (marginal(study, factor) for factor in term.factors):
            corners = [low * own.low, low * own.high, high * own.low, high * own.high]
            low, high = min(corners), max(corners)
        ranges.append((low, high))
    lows, highs = np.array(ranges).T
    return lows, highs


def stand_in_rows(study: Study, formula: ExpandedFormula, workers: int, rows: int) -> Batch:
    """Made-up rows with the declared columns, from which a method judges the size of what it will send."""
    rng, shape = np.random.default_rng(0), (workers, rows)
    drawn: dict[tuple[str, bool], Floats] = {}  # so that a variable has the same values in every term

    def draw(factor: Factor) -> Floats:
        if factor.level is None:
            own = marginal(study, factor)
            values = np.clip(rng.normal(own.mean, own.spread, shape), own.low, own.high)
            return drawn.setdefault(_source(factor), values)
        shares = level_shares(study, factor.variable)
        codes = drawn.setdefault(_source(factor), rng.choice(len(shares), shape, p=[*shares.values()]) * 1.0)
        return np.asarray(codes == list(shares).index(factor.level), np.float64)

    x: Floats = np.ones((*shape, len(formula.terms)))
    for place, term in enumerate(formula.terms):
        for factor in term.factors:
            x[..., place] *= draw(factor)
    columns = {role: draw(factor) for role, factor in formula.roles.items()}
    if formula.response.level is None and find_family(study.family)().has_binary_labels:
        columns["response"] = (rng.random(shape) < marginal(study, formula.response).mean) * 1.0
    return Batch(x, columns)


def _source(factor: Factor) -> tuple[str, bool]:
    """Its variable, and whether it takes that as a number. A formula can have both `month` and `C(month)`."""
    return factor.variable, factor.level is None
