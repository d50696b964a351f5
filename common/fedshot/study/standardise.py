"""The standardised coordinates of a study, from its declared columns alone.

The origin is the null model, which predicts the response's mean for every row. The basis whitens the design
matrix, so that E[z·zᵀ] = radius²·I if the columns are independent. That undoes raw years, large incomes, rare
levels and interactions alike. A study with a `box` takes that box instead.
"""

import numpy as np

from fedshot.arrays import Floats
from fedshot.models import find_family
from fedshot.models.coordinates import Coordinates
from fedshot.study.declared import marginal, second_moments, term_means
from fedshot.study.keys import Study
from fedshot.study.terms import ExpandedFormula

JITTER = 1e-14  # for each coefficient: floating-point error, so that a constant column has a Cholesky factor


def standard_coordinates(study: Study, formula: ExpandedFormula) -> Coordinates:
    family, d = find_family(study.family), len(formula.terms)
    unit = (marginal(study, formula.response).spread or 1.0) if family.scaled else 1.0
    if study.box is not None:
        low, high = study.box
        return Coordinates(origin=np.full(d, (low + high) / 2), basis=np.eye(d) * (high - low) / 2, unit=unit)
    basis = _whitening(study, formula) * unit * (study.radius or family.radius)
    return Coordinates(origin=null_coefficients(study, formula), basis=basis, unit=unit)


def null_coefficients(study: Study, formula: ExpandedFormula) -> Floats:
    """Those that give every row the eta of the response's mean, or come nearest without an intercept."""
    eta = find_family(study.family)().link(marginal(study, formula.response).mean)
    if formula.offset:
        eta -= marginal(study, formula.offset).mean
    if any(formula.is_intercept):
        return np.where(formula.is_intercept, eta, 0.0)
    whitening = _whitening(study, formula)
    return np.asarray(eta * whitening @ (whitening.T @ term_means(study, formula)))


def _whitening(study: Study, formula: ExpandedFormula) -> Floats:
    """The upper triangular W with Wᵀ·E[x·xᵀ]·W = I."""
    moments = second_moments(study, formula)
    sizes = np.sqrt(np.diag(moments))
    sizes[sizes == 0] = 1
    root = np.linalg.cholesky(moments / np.outer(sizes, sizes) + JITTER * len(sizes) * np.eye(len(sizes)))
    return np.asarray(np.triu(np.linalg.inv(root).T) / sizes[:, None])
