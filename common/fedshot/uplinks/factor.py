"""How the quantised uplink carries a Gram block AᵀA: as the triangular factor R with RᵀR = AᵀA.

A worker with n rows needs only n rows of R. And rounding R disturbs a weak direction of AᵀA in proportion to
its own strength, where rounding the entries of AᵀA would drown it.

The aggregator gets R + Δ, and adds up (R + Δ)ᵀ(R + Δ). The mean of ΔᵀΔ is a known diagonal, which it takes
off.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import msgspec
import numpy as np

from fedshot.arrays import Floats, Ints, spans
from fedshot.protocol.blocks import Gram, Measurements
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.sums import Sums
from fedshot.protocol.tally import LOW_BITS, LOW_MASK, FixedPoint, Tally, to_integers
from fedshot.protocol.triangles import symmetric, triangle_entries, triangle_indices
from fedshot.uplinks.carriers import Addends, Carrier
from fedshot.uplinks.quantiser import Quantiser

SIGN_STREAM = 10
ENTRY_BITS = 31  # of R in a tally, so that the products of a billion workers fit its 95 bits
HALF_BITS = LOW_BITS // 2
PRODUCTS_IN_CACHE = 1 << 17


def full_rank(plan: Plan, block: Gram) -> int:
    """The rows of R that lose nothing, for workers with no more rows than the study declares."""
    return min(block.d, plan.study.max_rows or block.d)


@dataclass(frozen=True, kw_only=True)
class FactorNoise:
    """The error in a sum G of RᵀR, which to first order is E = Σ ΔᵀR + RᵀΔ."""

    total: Floats  # G
    workers: float
    rank: int
    sketched: bool
    bias: Floats  # (columns,) the diagonal of the mean of Σ ΔᵀΔ
    row_variances: Floats  # (columns,) of an entry of Δ, weighted to the workers with the largest R
    resolution: float  # the square of the tally's own step

    @property
    def floor(self) -> Floats:
        """Along a direction with no data, all that is left is the scatter of ΔᵀΔ about its mean.

        That is a Wishart matrix, whose largest eigenvalue exceeds its mean by about 2·√(columns/workers) +
        columns/workers of it. The factors here are larger, since a floor that is too low lets noise pass
        for data, and one that is too high only flags a term that was barely informed.
        """
        scatter = 5 / self.workers**0.5 + 3 * len(self.bias) / self.workers
        return np.asarray(self.bias * scatter + self.workers * self.rank * self.resolution)

    @property
    def entry_variance(self) -> float:
        """Rounding enters twice, by ΔᵀR and RᵀΔ. A sketch adds products of two rows, with random signs."""
        return float(2 * self.bias.mean() / self.workers + self.sketched) / self.rank

    def of_product(self, vector: Floats) -> Floats:
        square = max(float(vector @ self.total @ vector), 0)
        through_rounding = self.row_variances @ vector**2 * self.total  # Σ Rᵀ·(Δ·vector)
        through_residuals = (square + self.bias @ vector**2) * self.row_variances  # Σ Δᵀ·((R + Δ)·vector)
        return np.asarray(through_rounding + np.diag(through_residuals))


class FactorCarrier(Carrier):
    block: Gram

    def __init__(self, block: Gram, plan: Plan) -> None:
        self.block, self.rank = block, msgspec.convert(plan.settings.get("rank"), int)
        self.quantiser = msgspec.convert(plan.settings.get(block.key), Quantiser)
        if not 1 <= self.rank <= block.d or self.quantiser.entries != triangle_entries(
            block.columns, self.rank
        ):
            raise ValueError("the factor's quantiser does not match its rank")
        self.sizes, self._sketched = self.quantiser.sizes, self.rank < full_rank(plan, block)
        self._entry_rows, self._entry_columns = triangle_indices(block.columns, self.rank)
        self._fraction_bits = ENTRY_BITS - math.ceil(math.log2(self.quantiser.largest))

    def encode(self, measured: Measurements, public: Noise) -> Ints:
        factors = self._factors(measured[self.block.name], public)
        entries = factors[:, 0] if self.rank == 1 else factors[:, self._entry_rows, self._entry_columns]
        return self.quantiser.encode(entries, public.stream(self.block.stream))

    def _factors(self, a: Floats, public: Noise) -> Floats:
        """(k, n, columns) to (k, rank, columns), zero below the diagonal."""
        workers, rows, columns = a.shape
        if self.rank < min(rows, self.block.d):
            # Rows are added together with random signs, which keeps RᵀR unbiased: a count sketch.
            signs = np.where(public.stream(SIGN_STREAM).dither(rows) < 0.5, 1.0, -1.0)
            padded = np.zeros((workers, -(-rows // self.rank) * self.rank, columns))
            padded[:, :rows] = a * signs[..., None]
            a = padded.reshape(workers, -1, self.rank, columns).sum(axis=1)
        if a.shape[1] > 1:
            a = np.asarray(np.linalg.qr(a, mode="r"))[:, : self.rank]
        return a if a.shape[1] == self.rank else np.pad(a, ((0, 0), (0, self.rank - a.shape[1]), (0, 0)))

    def addends(self, codes: dict[str, Ints], public: Noise, groups: Ints) -> Addends:
        name, clipped, squared_bounds = self._tally_names()
        quantiser, own = self.quantiser, codes[self.block.name]
        entries = quantiser.decode(own, public.stream(self.block.stream))
        factors = entries[:, None]
        if self.rank > 1:
            factors = np.zeros((len(own), self.rank, self.block.columns))
            factors[:, self._entry_rows, self._entry_columns] = entries
        squares = quantiser.bound(own) ** 2
        by_worker = {
            clipped: FixedPoint.whole(quantiser.clipped(own).astype(np.int64)),
            squared_bounds: FixedPoint.of(squares, max(quantiser.bounds) ** 2),
            f"{name}: weighted bounds": FixedPoint.wide(
                (squares * np.einsum("ke,ke->k", entries, entries) / quantiser.largest**2)[:, None]
            ),
        }
        return Addends(by_worker, {name: _exact_products(factors, groups, self._fraction_bits)})

    def read(self, tally: Tally, sums: Sums) -> None:
        name, clipped, squared_bounds = self._tally_names()
        columns, diagonal = self.block.columns, np.arange(self.block.columns)
        products, squares = symmetric(tally[name], columns), tally[squared_bounds]
        weighted_bounds = tally[f"{name}: weighted bounds"].sum() * self.quantiser.largest**2
        mean_square_bound = weighted_bounds / max(products[:, diagonal, diagonal].sum(), 1e-300)
        unit_bias = np.bincount(self._entry_columns, self.quantiser.variances, columns)
        products[:, diagonal, diagonal] -= squares * unit_bias

        sums.blocks[name], sums.clipped[name] = products, float(tally[clipped].sum())
        sums.gram_noise[name] = FactorNoise(
            total=products.sum(axis=0),
            workers=sums.workers,
            rank=self.rank,
            sketched=self._sketched,
            bias=unit_bias * squares.sum(),
            row_variances=unit_bias * mean_square_bound / self.rank,
            resolution=4.0**-self._fraction_bits,
        )


def _exact_products(factors: Floats, groups: Ints, fraction_bits: int) -> FixedPoint:
    """The upper triangle of Σ RᵀR in each group that has a worker.

    A matrix product is far faster than one for each worker, and it is exact if the entries are small
    integers. So R is rounded to fixed point, and each entry is split into an upper and a lower 16 bits.
    """
    _, rank, columns = factors.shape
    order = np.argsort(groups.astype(np.uint16), kind="stable")
    whole = to_integers(factors.take(order, axis=0), fraction_bits).reshape(-1, columns)
    halves = np.empty((len(whole), 2 * columns))
    halves[:, :columns], halves[:, columns:] = whole >> HALF_BITS, whole & ((1 << HALF_BITS) - 1)
    sizes = np.bincount(groups)
    ends = (np.cumsum(sizes[sizes > 0]) * rank).tolist()
    by_group = [halves[start:end] for start, end in pairwise([0, *ends])]

    high, low = np.empty((2, len(by_group), triangle_entries(columns)), np.int64)
    for first, stop in spans(0, len(by_group), PRODUCTS_IN_CACHE // (2 * columns) ** 2):
        products = np.empty((stop - first, 2 * columns, 2 * columns))
        for product, rows in zip(products, by_group[first:stop], strict=True):
            np.dot(rows.T, rows, out=product)
        flat = products.reshape(len(products), -1)
        upper, mixed, mirrored, lower = (flat.take(at, axis=1).astype(np.int64) for at in _quarters(columns))
        mixed += mirrored
        lower += (mixed & ((1 << HALF_BITS) - 1)) << HALF_BITS
        high[first:stop] = upper + (mixed >> HALF_BITS) + (lower >> LOW_BITS)
        low[first:stop] = lower & LOW_MASK
    return FixedPoint(high=high, low=low, fraction_bits=2 * fraction_bits)


@cache
def _quarters(columns: int) -> list[Ints]:
    """Where the triangle's entries lie in the flat product: upper·upper, both mixed ones, and lower·lower."""
    i, j = triangle_indices(columns)
    pairs = [(i, j), (i, columns + j), (j, columns + i), (columns + i, columns + j)]
    return [row * 2 * columns + column for row, column in pairs]
