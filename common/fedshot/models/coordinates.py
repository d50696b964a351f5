"""Standardised coefficients φ, in which every method works. The search box is [-1, 1]^d in them.

The coefficients in the table's units are θ = origin + basis·φ. A row x then has the linear predictor

    η = (x·θ + its offset) / unit = z·φ + offset,    where z = x·basis / unit
"""

from dataclasses import dataclass

import numpy as np

from fedshot.arrays import FEW_COLUMNS, Floats, dot
from fedshot.models.quadratic import Quadratic
from fedshot.models.rows import Batch


@dataclass(frozen=True)
class Coordinates:
    origin: Floats  # (d,)
    basis: Floats  # (d, d)
    unit: float  # of the response and of eta

    def standardise(self, batch: Batch) -> Batch:
        """With z as the design matrix, and the origin's part of eta in the offset."""
        x, basis = batch.x, self.basis / self.unit
        if x.shape[1] == 1 and len(basis) <= FEW_COLUMNS:  # numpy is slow at many tiny matrices
            z, offset = np.stack([dot(x, column) for column in basis.T], -1), dot(x, self.origin)
        else:
            z, offset = x @ basis, x @ self.origin
        if "offset" in batch.columns:
            offset += batch.columns["offset"]
        scaled = {"response": batch.columns["response"] / self.unit, "offset": offset / self.unit}
        return Batch(z, batch.columns | scaled)

    def coefficients(self, points: Floats) -> Floats:
        """(..., d) points in the table's units."""
        return self.origin + points @ self.basis.T

    def point(self, coefficients: Floats) -> Floats:
        """(d,) coefficients as φ."""
        return np.asarray(np.linalg.solve(self.basis, coefficients - self.origin))

    def variances(self, covariance: Floats) -> Floats:
        """(d,) of the coefficients in the table's units, from a covariance of φ."""
        return np.asarray(np.maximum(((self.basis @ covariance) * self.basis).sum(axis=1), 0))

    def gradients(self, gradients: Floats) -> Floats:
        """(count, d) gradients of the loss in φ, in the table's units."""
        return np.asarray(np.linalg.solve(self.basis.T, gradients.T).T * self.unit**2)

    def ridge_penalty(self, strengths: Floats) -> Quadratic:
        """Σ strengthⱼ·θⱼ²/2 as a function of φ."""
        weighted = self.basis.T * strengths / self.unit**2
        return Quadratic(weighted @ self.basis, weighted @ self.origin)
