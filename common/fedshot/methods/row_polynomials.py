"""[worker] A site's rows as three polynomials in φ, each expanded around the site's own fit.

A row depends on φ only through t = z·(φ − own fit), the move of its eta. So each of these is a polynomial in
t, which is multiplied out and summed over the rows:

    loss       the loss itself: slope·t + curvature·t²/2, and at degree 4 two more terms
    meat       one whose second derivative is slope², so that its curvature at the answer is Σ score·scoreᵀ,
               the meat of the sandwich formula
    distance   curvature·t² or curvature·t⁴, which tells the aggregator how far the answer lies from where
               rows were expanded
"""

from collections.abc import Iterable, Mapping

import numpy as np

from fedshot.arrays import Floats, spans
from fedshot.methods.polynomials import Monomials
from fedshot.models.objective import Expansion, Objective

ROWS_AT_ONCE = 1 << 15  # a large site's steps would leave the cache


def in_pieces(objective: Objective) -> list[Objective]:
    return [objective.subset(slice(*span)) for span in spans(0, objective.rows, ROWS_AT_ONCE)]


def summed_moments(
    pieces: Iterable[Objective], fits: Floats, wanted: Mapping[str, Monomials]
) -> dict[str, Floats]:
    """(k, monomials) for each wanted polynomial: its coefficients in φ, without their multiplicities."""
    moments: dict[str, Floats] = {name: np.zeros((len(fits), own.count)) for name, own in wanted.items()}
    quartic = any(monomials.degree == 4 and name != "distance" for name, monomials in wanted.items())
    for piece in pieces:
        expansion = piece.expand(fits)
        cubics = piece.cubic_slopes(fits) if quartic else np.zeros(0)
        at_fit = (expansion.directions @ fits[..., None])[..., 0]
        # Polynomials of one degree share the costly part, which is the rows' own monomials.
        for monomials in dict.fromkeys(wanted.values()):
            names = [name for name in wanted if wanted[name] is monomials]
            weights = np.array(
                [_shifted(_in_t(name, monomials, expansion, cubics), at_fit) for name in names]
            )
            for worker, rows in enumerate(expansion.directions):
                for name, own in zip(names, monomials.moments(rows, weights[:, :, worker]), strict=True):
                    moments[name][worker] += own
    return moments


def slope_as_sent(objective: Objective, degree: int, t: Floats) -> tuple[Floats, Floats]:
    """[aggregator] The (k, n) slopes and curvatures of the rows' polynomials around φ = 0, after moves t."""
    origin = np.zeros(objective.d)
    if degree == 4:
        in_t = _quartic("loss", objective.cubic_slopes(origin))
    else:
        in_t = _quadratic("loss", objective.expand(origin))
    at_t = _shifted(in_t, -t)
    return at_t[1], 2 * at_t[2]


def _in_t(name: str, monomials: Monomials, expansion: Expansion, cubics: Floats) -> Floats:
    """(degree + 1, k, n) each row's coefficients of 1, t, t² and so on."""
    if name == "distance":
        return np.asarray(np.multiply.outer(np.eye(monomials.degree + 1)[-1], expansion.curvatures))
    return _quadratic(name, expansion) if monomials.degree == 2 else _quartic(name, cubics)


def _quadratic(name: str, expansion: Expansion) -> Floats:
    """(3, k, n) each row's coefficients of 1, t and t²."""
    slope, curvature, zero = expansion.slopes, expansion.curvatures, np.zeros_like(expansion.slopes)
    return np.array([zero, zero, slope**2 / 2] if name == "meat" else [zero, slope, curvature / 2])


def _quartic(name: str, cubics: Floats) -> Floats:
    """(5, k, n) the same up to t⁴, from each row's slope as a cubic in t."""
    slope, curvature, second, third = cubics
    zero = np.zeros_like(slope)
    if name == "meat":  # (slope + curvature·t)², integrated twice
        return np.array([zero, zero, slope**2 / 2, slope * curvature / 3, curvature**2 / 12])
    # The cubic rises everywhere if its derivative has no real root. Each row's loss is then convex, so the
    # sum has one minimum, however far away that lies.
    third = np.maximum(third, second**2 / (3 * np.maximum(curvature, 1e-12)))
    return np.array([zero, slope, curvature / 2, second / 3, third / 4])


def _shifted(polynomials: Floats, by: Floats) -> Floats:
    """The coefficients in s of polynomials in t = s − by. Horner's rule, in place."""
    for lowest in range(len(polynomials) - 1):
        for power in reversed(range(lowest, len(polynomials) - 1)):
            polynomials[power] -= by * polynomials[power + 1]
    return polynomials
