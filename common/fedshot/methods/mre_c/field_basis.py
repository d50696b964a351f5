"""The functions from which the refinement builds a stand-in for the expected loss.

First come monomials over a window. Then, for each of some widths, come monomials times a Gaussian bump at the
window's centre, which add detail there. With u = (φ − centre)/width, a function is

    width²·monomial(u)        or        width²·monomial(u)·exp(−‖u‖²/2)

The factor width² makes every coefficient a curvature, whatever the width.
"""

from dataclasses import dataclass

import numpy as np

from fedshot.arrays import Floats
from fedshot.methods.polynomials import monomial_count, monomials_of
from fedshot.models.newton import Derivatives, Function

BUMP_DEGREE = 3  # the lowest that can bend a gradient differently on the two sides of a kink
FAINTEST_BUMP = 60.0  # as a power of 1/e; arithmetic on smaller numbers is slow, and adds nothing


@dataclass(frozen=True, kw_only=True)
class FieldBasis:
    centre: Floats
    radius: float  # half the edge of the window, and the monomials' width
    degree: int
    bump_widths: tuple[float, ...] = ()

    def functions_up_to(self, degree: int) -> int:
        """How many of the first functions are monomials up to this degree. A constant has no gradient, so
        it is left out.
        """
        return monomial_count(len(self.centre), degree) - 1

    def gradients(self, points: Floats) -> Floats:
        """(k, d, functions) at (k, d) points."""
        d, away = len(self.centre), points - self.centre
        parts = [self.radius * monomials_of(d, self.degree).gradients(away / self.radius)[..., 1:]]
        for width in self.bump_widths:
            u, monomials = away / width, monomials_of(d, BUMP_DEGREE)
            by_product_rule = monomials.gradients(u) - u[..., None] * monomials.values(u).T[:, None]
            parts.append(by_product_rule * (width * _bump(u))[:, None, None])
        return np.concatenate(parts, axis=2)

    def derivatives(self, combinations: Floats, point: Floats) -> Derivatives:
        """Of (k, functions) combinations of the functions, all at one (d,) point."""
        d, away, used = len(point), point - self.centre, self.functions_up_to(self.degree)
        with_constant = np.hstack([np.zeros((len(combinations), 1)), combinations[:, :used]])
        plain = monomials_of(d, self.degree).derivatives(with_constant, away / self.radius)
        value, gradient, curvature = (
            plain.value * self.radius**2,
            plain.gradient * self.radius,
            plain.curvature,
        )
        for width in self.bump_widths:
            u, monomials = away / width, monomials_of(d, BUMP_DEGREE)
            own, bump = monomials.derivatives(combinations[:, used : used + monomials.count], u), _bump(u)
            used += monomials.count
            cross = own.gradient[:, :, None] * u
            of_bump = np.multiply.outer(own.value, np.outer(u, u) - np.eye(d))
            value += width**2 * bump * own.value
            gradient += width * bump * (own.gradient - np.outer(own.value, u))
            curvature += bump * (own.curvature - cross - cross.mT + of_bump)
        return Derivatives(value, gradient, curvature)


@dataclass(frozen=True)
class FittedLoss(Function):
    basis: FieldBasis
    coefficients: Floats  # (functions,)

    def derivatives(self, points: Floats) -> Derivatives:
        return self.basis.derivatives(self.coefficients[None], points[0])


def _bump(u: Floats) -> Floats:
    return np.asarray(np.exp(-np.minimum(np.einsum("...i,...i->...", u, u) / 2, FAINTEST_BUMP)))
