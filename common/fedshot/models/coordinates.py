"""Standardised coordinates φ, derived from the study alone. The search box is [-1, 1]^d in them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedshot.arrays import Floats
from fedshot.models.losses import Loss
from fedshot.models.objective import FEW_COLUMNS, Objectives, Quadratic, dot
from fedshot.models.rows import Batch


@dataclass(frozen=True)
class Frame:
    """Coefficients in the table's units are origin + basis·φ."""

    loss: Loss
    origin: Floats  # (d,)
    basis: Floats  # (d, d)
    unit: float  # labels and eta are divided by this
    ridge: Floats  # (d,) the penalty on each coefficient, in the table's units

    @property
    def d(self) -> int:
        return len(self.origin)

    @cached_property
    def penalty(self) -> Quadratic:
        """The ridge penalty in φ. It is public, so the aggregator can add it and no bits carry it."""
        weighted = self.basis.T * self.ridge / self.unit**2
        return Quadratic(weighted @ self.basis, weighted @ self.origin)

    def objectives(self, batch: Batch) -> Objectives:
        # numpy's product of many tiny matrices is slow, and a worker's result must not depend on its batch.
        by_column = batch.x.shape[1] == 1 and self.d <= FEW_COLUMNS
        offset = dot(batch.x, self.origin) if by_column else batch.x @ self.origin
        if batch.offset is not None:
            offset += batch.offset
        basis = self.basis / self.unit
        z = np.stack([dot(batch.x, column) for column in basis.T], -1) if by_column else batch.x @ basis
        return Objectives(self.loss, z, batch.y / self.unit, offset / self.unit)

    def coefficients(self, points: Floats) -> Floats:
        """(..., d) points in the table's units."""
        return self.origin + points @ self.basis.T

    def points(self, coefficients: Floats) -> Floats:
        """(d,) coefficients as a point φ."""
        return np.asarray(np.linalg.solve(self.basis, coefficients - self.origin))
