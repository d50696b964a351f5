"""What follows from a study's declared columns if they are taken as independent of each other."""

import numpy as np

from fedshot.arrays import Floats
from fedshot.errors import InputError
from fedshot.models.losses import find_loss
from fedshot.models.rows import Batch
from fedshot.protocol.plan import Plan
from fedshot.study import Study
from fedshot.study.terms import Factor, Model


def numeric_facts(study: Study, variable: str) -> tuple[float, float, float, float]:
    """(lowest, highest, centre, spread). The last two default to those of an even spread over the range."""
    column = study.columns.get(variable)
    if column is None or column.range is None:
        raise InputError(f"the study gives no range for {variable!r}; add it under [columns]")
    low, high = column.range
    centre = (low + high) / 2 if column.centre is None else column.centre
    spread = (high - low) / 12**0.5 if column.spread is None else column.spread
    return low, high, centre, spread


def level_shares(study: Study, variable: str) -> dict[str, float]:
    column = study.columns[variable]
    levels = column.levels or ()
    counts = np.maximum(column.counts or [1] * len(levels), 1)
    return dict(zip(levels, (counts / counts.sum()).tolist(), strict=True))


def mean_and_spread(study: Study, factor: Factor) -> tuple[float, float]:
    if factor.level is None:
        return numeric_facts(study, factor.variable)[2:]
    share = level_shares(study, factor.variable)[factor.level]
    return share, (share * (1 - share)) ** 0.5


def factor_range(study: Study, factor: Factor) -> tuple[float, float]:
    return numeric_facts(study, factor.variable)[:2] if factor.level is None else (0.0, 1.0)


def second_moments(study: Study, model: Model) -> Floats:
    """E[x·xᵀ] of the design matrix."""
    moments = np.ones((len(model.terms),) * 2)
    by_term = [{(f.variable, f.level is None): f for f in term.factors} for term in model.terms]
    for variable, numeric in dict.fromkeys(key for factors in by_term for key in factors):
        factors = [factors.get((variable, numeric)) for factors in by_term]
        mean, spread = np.array([mean_and_spread(study, f) if f else (1.0, 0.0) for f in factors]).T
        if numeric:
            moments *= np.outer(mean, mean) + np.outer(spread, spread)
        else:
            # Two indicators of one column are never 1 together, unless they are the same.
            both = [[1.0 if not (f and g) else (f == g) / share for g in factors]
                    for f, share in zip(factors, mean, strict=True)]  # fmt: skip
            moments *= np.outer(mean, mean) * both
    return moments


def term_means(study: Study, model: Model) -> Floats:
    return np.array([np.prod([mean_and_spread(study, f)[0] for f in term.factors]) for term in model.terms])


def term_steps(plan: Plan) -> Floats:
    """How far each term differs between typical rows: 1 for a level, a spread for a number, 0 if constant."""

    def step(factor: Factor) -> float:
        return 1.0 if factor.level is not None else mean_and_spread(plan.study, factor)[1]

    return np.array([np.prod([*map(step, term.factors), bool(term.factors)]) for term in plan.model.terms])


def term_ranges(study: Study, model: Model) -> tuple[Floats, Floats]:
    """The lowest and highest value of each column of the design matrix."""
    ranges = []
    for term in model.terms:
        ends = np.ones(1)
        for factor in term.factors:
            ends = np.outer(ends, factor_range(study, factor)).ravel()
            ends = np.array([ends.min(), ends.max()])
        ranges.append((ends[0], ends[-1]))
    low, high = np.array(ranges).T
    return low, high


def standardise(study: Study, model: Model) -> tuple[Floats, Floats, float]:
    """The frame's origin, basis and unit.

    By default the origin fits the response's centre, and the basis whitens the design matrix as far as the
    declared columns allow, which undoes raw years, rare levels and interactions alike.
    """
    family, d = find_loss(study.family), len(model.terms)
    centre, spread = mean_and_spread(study, model.response)
    unit = (spread or 1.0) if family.scaled else 1.0
    if study.box is not None:
        low, high = study.box
        return np.full(d, (low + high) / 2), np.eye(d) * (high - low) / 2, unit

    moments = second_moments(study, model)
    size = np.sqrt(np.diag(moments))
    size[size == 0] = 1
    root = np.linalg.cholesky(moments / np.outer(size, size) + 1e-14 * d * np.eye(d))
    whitening = np.triu(np.linalg.inv(root).T) / size[:, None]

    level = family().link(centre) - (mean_and_spread(study, model.offset)[0] if model.offset else 0.0)
    intercept = np.array([not term.factors for term in model.terms])
    if intercept.any():
        origin = level * intercept
    else:
        origin = level * whitening @ (whitening.T @ term_means(study, model))
    return origin, whitening * unit * (study.radius or family.radius), unit


def z_spreads(plan: Plan) -> Floats:
    """The root mean square of each column of the standardised design matrix z."""
    if plan.study.box is None:
        return np.full(plan.frame.d, plan.study.radius or plan.frame.loss.radius)
    sizes = np.sqrt(np.diag(second_moments(plan.study, plan.model)))
    return np.asarray(np.where(sizes > 0, sizes, 1) * np.diag(plan.frame.basis) / plan.unit)


def typical_curvature(plan: Plan) -> float:
    """The loss's second derivative at a row whose label is the response's centre, and is fitted."""
    loss, centre = plan.frame.loss, mean_and_spread(plan.study, plan.model.response)[0] / plan.unit
    return max(float(loss.curvature(np.array([loss.link(centre)]), np.array([centre]))[0]), 1e-6)


def level_direction(plan: Plan) -> Floats:
    """The move in φ that adds 1 to every row's eta, or comes nearest to that without an intercept."""
    intercept = np.array([not term.factors for term in plan.model.terms])
    if intercept.any():
        return np.asarray(np.linalg.solve(plan.frame.basis, intercept * plan.unit))
    means = term_means(plan.study, plan.model) @ plan.frame.basis / plan.unit
    direction = means / z_spreads(plan) ** 2
    # Centred columns cannot move eta's level; any direction of unit effect then gives its typical size.
    return np.asarray(direction if direction @ means > 0.25 else 1 / (z_spreads(plan) * plan.frame.d**0.5))


def row_reach(plan: Plan) -> tuple[Floats, float]:
    """The largest size, within the declared ranges, of each entry of z and of the label less the offset."""
    study, model, frame = plan.study, plan.model, plan.frame
    low, high = term_ranges(study, model)
    middle, half = (low + high) / 2, (high - low) / 2
    z = (np.abs(middle @ frame.basis) + half @ np.abs(frame.basis)) / frame.unit
    y_low, y_high = factor_range(study, model.response)
    o_low, o_high = factor_range(study, model.offset) if model.offset else (0.0, 0.0)
    off_centre = abs((y_low + y_high - o_low - o_high) / 2 - middle @ frame.origin)
    residual = off_centre + (y_high - y_low + o_high - o_low) / 2 + half @ np.abs(frame.origin)
    return z, float(residual) / frame.unit


def stand_in_rows(study: Study, model: Model, workers: int, n: int) -> Batch:
    """Made-up rows with the declared columns, from which a method judges the size of what it will send."""
    rng = np.random.default_rng(0)
    drawn: dict[tuple[str, bool], Floats] = {}

    def draw(factor: Factor) -> Floats:
        key = (factor.variable, factor.level is None)
        if factor.level is None:
            low, high, centre, spread = numeric_facts(study, factor.variable)
            return drawn.setdefault(key, np.clip(rng.normal(centre, spread, (workers, n)), low, high))
        shares = level_shares(study, factor.variable)
        chosen = drawn.setdefault(key, rng.choice(len(shares), (workers, n), p=list(shares.values())) * 1.0)
        return np.asarray(chosen == list(shares).index(factor.level), np.float64)

    x: Floats = np.ones((workers, n, len(model.terms)))
    for j, term in enumerate(model.terms):
        for factor in term.factors:
            x[..., j] *= draw(factor)
    y = draw(model.response)
    if find_loss(study.family)().bad_labels(y):  # a yes/no outcome
        y = (rng.random((workers, n)) < mean_and_spread(study, model.response)[0]) * 1.0
    return Batch(x, y, draw(model.offset) if model.offset else None)
