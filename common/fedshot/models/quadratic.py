"""Quadratic functions, such as a ridge penalty, and the algebra of a curvature that may be singular."""

from dataclasses import dataclass

import numpy as np

from fedshot.arrays import FEW_COLUMNS, Bools, Floats, dot

# An eigenvalue this far below the largest is floating-point error: 10⁵ times that of one operation.
NEGLIGIBLE = 1e-11


@dataclass(frozen=True)
class Quadratic:
    """φᵀ·curvature·φ/2 + slope·φ."""

    curvature: Floats  # (d, d)
    slope: Floats  # (d,)

    @classmethod
    def around(cls, centre: Floats, curvature: Floats) -> "Quadratic":
        return cls(curvature, -curvature @ centre)

    @classmethod
    def spherical(cls, d: int, curvature: float) -> "Quadratic":
        """Centred on zero, with the same curvature in every direction."""
        return cls(curvature * np.eye(d), np.zeros(d))

    def __add__(self, other: "Quadratic") -> "Quadratic":
        return Quadratic(self.curvature + other.curvature, self.slope + other.slope)

    def __mul__(self, weight: float) -> "Quadratic":
        return Quadratic(self.curvature * weight, self.slope * weight)

    def gradient(self, points: Floats) -> Floats:
        """At (..., d) points."""
        if points.ndim > 1 and len(self.slope) <= FEW_COLUMNS:
            pairs = zip(self.curvature.T, self.slope, strict=True)
            return np.array([dot(points, column) + slope for column, slope in pairs]).T
        return np.asarray((points[..., None, :] @ self.curvature)[..., 0, :] + self.slope)


def spectrum(curvature: Floats, floor: float = 0.0) -> tuple[Floats, Floats, Bools]:
    """Rising eigenvalues, eigenvectors as columns, and which stand clear of the floor and of zero."""
    eigenvalues, eigenvectors = np.linalg.eigh(curvature)
    return eigenvalues, eigenvectors, eigenvalues > max(floor, NEGLIGIBLE * eigenvalues[-1], 0)


def relative_spectrum(matrix: Floats, curvature: Floats, floor: float = 0.0) -> tuple[Floats, Floats]:
    """Rising ratios of the matrix to the curvature, and as columns their directions, of curvature 1."""
    eigenvalues, eigenvectors, clear = spectrum(curvature, floor)
    whitening = eigenvectors[:, clear] / np.sqrt(eigenvalues[clear])
    ratios, rotation = np.linalg.eigh(whitening.T @ matrix @ whitening)
    return ratios, whitening @ rotation


def invert(curvature: Floats, floor: float = 0.0) -> Floats:
    """The inverse on directions whose curvature is above the floor. The data say nothing of the others."""
    eigenvalues, eigenvectors, clear = spectrum(curvature, floor)
    return np.asarray((eigenvectors[:, clear] / eigenvalues[clear]) @ eigenvectors[:, clear].T)


def at_least(curvature: Floats, floor: float) -> Floats:
    """The curvature, raised to the floor in each direction where it is less."""
    eigenvalues, eigenvectors = np.linalg.eigh(curvature)
    return np.asarray((eigenvectors * np.maximum(eigenvalues, floor)) @ eigenvectors.T)


def noise_floor(d: int, entry_variance: float) -> float:
    """A size that no eigenvalue of a symmetric matrix of independent noise is likely to pass.

    Wigner's semicircle ends at 2·√(d·variance), and the rest is a margin for small d.
    """
    return float(2.5 * (d * entry_variance) ** 0.5)
