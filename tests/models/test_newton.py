"""The solver on functions that are not convex, as polynomials fitted to noise can be."""

import numpy as np
import pytest

from fedshot.methods.polynomials import Polynomial, monomials_of
from fedshot.models.newton import Region, minimise
from fedshot.models.quadratic import Quadratic


def minimum(coefficients, d, degree, start, region=None):
    function = Polynomial(monomials_of(d, degree), np.array(coefficients, float))
    [point], [converged] = minimise(
        function, Quadratic.spherical(d, 0), np.array([start], float), region=region
    )
    return point.tolist(), converged


def test_it_goes_downhill_from_where_the_function_bends_down():
    assert minimum([0, 0, -2, 0, 1], 1, 4, [0.1]) == (pytest.approx([1]), True)  # x⁴ − 2x²


def test_a_minimum_on_a_wall_is_the_least_along_that_wall():
    coefficients = [0, -6, 0, 1, 1, 1]  # x² + xy + y² − 6x, which is least at (4, −2)
    assert minimum(coefficients, 2, 2, [0, 0], Region(low=-1, high=1)) == (pytest.approx([1, -0.5]), True)


def test_a_flat_direction_is_left_alone():
    assert minimum([0, -2, 0, 1, 0, 0], 2, 2, [0, 0.3]) == (pytest.approx([1, 0.3]), True)  # x² − 2x


@pytest.mark.parametrize(("coefficients", "degree"), [([0, 1, -1], 2), ([0, 1, 0.1, 0, -1], 4)])
def test_a_function_with_no_minimum_ends_at_a_finite_point_and_says_so(coefficients, degree):
    [point], converged = minimum(coefficients, 1, degree, [0])
    assert abs(point) < 1e30
    assert not converged
