"""What the aggregator keeps of signals: exact integer sums, so that order and merging change nothing."""

import io
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fedshot.arrays import Floats, Ints

GROUP_BITS = 10
MAX_GROUPS = 1 << GROUP_BITS
FEW_COLUMNS = 8  # up to here, sums are fastest one column at a time
LOW_BITS = 32
LOW_MASK = (1 << LOW_BITS) - 1


@dataclass(frozen=True, eq=False)
class Tally:
    """A sparse table of 95-bit sums, with a row for each (cell, group) that received something.

    A group is a fixed set of ids. What a cell and a column mean is the estimator's choice.
    """

    workers: int
    keys: Ints  # (rows,) cell · MAX_GROUPS + group, ascending
    high: Ints  # (rows, columns); a sum is high · 2³² + low
    low: Ints  # in [0, 2³²)

    @classmethod
    def empty(cls) -> "Tally":
        return cls(0, np.zeros(0, np.int64), np.zeros((0, 0), np.int64), np.zeros((0, 0), np.int64))

    @classmethod
    def of(cls, workers: int, groups: Ints, values: Ints, cells: Ints | int = 0) -> "Tally":
        """Add up the rows of `values` by group and cell. Cells are below 2⁵³."""
        keys = cells * MAX_GROUPS + groups
        if len(values) * max(int(values.max(initial=0)), -int(values.min(initial=0))) < 2**62:
            keys, (sums,) = _add_by_key(keys, values)
            return cls(workers, keys, sums >> LOW_BITS, sums & LOW_MASK)
        keys, (high, low) = _add_by_key(keys, values >> LOW_BITS, values & LOW_MASK)
        return cls.carried(workers, keys, high, low)

    @classmethod
    def of_wide(cls, workers: int, groups: Ints, values: Floats) -> "Tally":
        """The same for numbers past 2⁶³, which are first rounded to integers."""
        low = np.rint(values)
        high = np.floor(low / 2.0**LOW_BITS)  # np.divmod takes several times as long
        low -= high * 2.0**LOW_BITS
        keys, limbs = _add_by_key(groups, high.astype(np.int64), low.astype(np.int64))
        return cls.carried(workers, keys, *limbs)

    @classmethod
    def carried(cls, workers: int, keys: Ints, high: Ints, low: Ints) -> "Tally":
        """From limbs whose low part may be out of range."""
        return cls(workers, keys, high + (low >> LOW_BITS), low & LOW_MASK)

    @classmethod
    def merge(cls, tallies: Iterable["Tally"]) -> "Tally":
        parts = [tally for tally in tallies if tally.workers]
        if len(parts) < 2:
            return parts[0] if parts else cls.empty()
        # A stable sort merges ascending runs in linear time; np.unique takes thirty times as long.
        keys = np.concatenate([part.keys for part in parts])
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        first = np.r_[True, keys[1:] != keys[:-1]]
        keys, places = keys[first], np.empty_like(order)
        places[order] = np.cumsum(first) - 1
        columns = parts[0].low.shape[1]
        shape = (columns, len(keys))
        high, low = (np.zeros(shape, np.int64, "C" if columns <= FEW_COLUMNS else "F") for _ in range(2))
        for part, rows in zip(parts, np.split(places, np.cumsum([len(p.keys) for p in parts])), strict=False):
            _add_into(high, rows, part.high)
            _add_into(low, rows, part.low)
        return cls.carried(sum(part.workers for part in parts), keys, high.T, low.T)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally.merge([self, other])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tally) and self.to_bytes() == other.to_bytes()

    @property
    def groups(self) -> Ints:
        return self.keys % MAX_GROUPS

    @property
    def cells(self) -> Ints:
        return self.keys // MAX_GROUPS

    @property
    def sums(self) -> Floats:
        """(rows, columns), each rounded once to the nearest float."""
        return np.ascontiguousarray(self.high * float(1 << LOW_BITS) + self.low)

    def leaving_out(self, groups: Ints) -> "Tally":
        """Without these groups' sums. The count of workers stays."""
        kept = ~np.isin(self.groups, groups)
        return Tally(self.workers if kept.any() else 0, self.keys[kept], self.high[kept], self.low[kept])

    def without_groups(self) -> "Tally":
        """All groups added together. A small group can give a signal away; this is what may be kept."""
        keys, (high, low) = _add_by_key(self.cells * MAX_GROUPS, self.high, self.low)
        return Tally.carried(self.workers, keys, high, low)

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        for array in (np.array(self.workers), self.keys, self.high, self.low):
            np.save(buffer, np.asarray(array, "<i8", order="C"))
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Tally":
        buffer = io.BytesIO(data)
        workers, keys, high, low = (np.load(buffer) for _ in range(4))
        return cls(int(workers), keys, high, low)


def fixed_point(values: Floats, fraction_bits: int) -> Ints:
    """Round each worker's numbers to integers before they are added, so that the sum is exact."""
    return np.asarray(np.rint(values * 2.0**fraction_bits), np.int64)


def _add_into(columns: Ints, rows: Ints, table: Ints) -> None:
    """Add each row of the table to its place in (columns, places). Wide tables must not repeat a place."""
    if len(columns) > FEW_COLUMNS:
        columns.T[rows] += table
    elif table.any():
        for column, values in zip(columns, table.T, strict=True):
            np.add.at(column, rows, values)


def _add_by_key(keys: Ints, *tables: Ints) -> tuple[Ints, list[Ints]]:
    if len(keys) == 0:
        return keys, list(tables)
    groups = keys & (MAX_GROUPS - 1)
    width, cells = int(groups.max()) + 1, keys >> GROUP_BITS
    if tables[0].shape[1] <= FEW_COLUMNS and (size := (int(cells.max()) + 1) * width) <= 8 * len(keys):
        # A table with a row for every possible key needs no sort.
        places, seen = cells * width + groups, np.zeros(size, bool)
        seen[places] = True
        found, sums = np.flatnonzero(seen), np.zeros((len(tables), tables[0].shape[1], size), np.int64)
        for own, table in zip(sums, tables, strict=True):
            _add_into(own, places, table)
        keys = found + found // width * (MAX_GROUPS - width)
        return keys, [own.take(found, axis=1).T for own in sums]
    # numpy sorts 16-bit keys by radix, several times faster.
    order = np.argsort(keys.astype(np.uint16), kind="stable") if keys.max() < 1 << 16 else np.argsort(keys)
    keys = keys[order]
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    return keys[starts], [np.add.reduceat(table.take(order, axis=0), starts, axis=0) for table in tables]
