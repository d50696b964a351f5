"""What the aggregator keeps of signals: exact sums, so that order and merging change nothing.

Each worker's numbers are rounded to fixed point, and added as integers of 95 bits. The result is then the
same to the last bit on any number of processes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fedshot.arrays import Floats, Ints

MAX_GROUPS = 1024
# So many numbers of so many bits add up within one int64.
MOST_ADDENDS, SIGNIFICANT_BITS = 1 << 17, 44
LOW_BITS = 32
LOW_MASK = (1 << LOW_BITS) - 1
NARROW = 8  # columns; up to here, sums are fastest one column at a time


@dataclass(frozen=True, kw_only=True)
class FixedPoint:
    """A (rows, columns) table of the numbers (high·2³² + low) / 2^fraction_bits."""

    high: Ints | None = None  # None is zero
    low: Ints
    fraction_bits: int = 0

    @classmethod
    def of(cls, values: Floats, largest: float) -> "FixedPoint":
        """(rows,) or (rows, columns) numbers, none of them larger in size than `largest`."""
        bits = fraction_bits(largest)
        return cls(low=to_integers(values, bits).reshape(len(values), -1), fraction_bits=bits)

    @classmethod
    def whole(cls, values: Ints) -> "FixedPoint":
        """(rows,) counts."""
        return cls(low=values.reshape(len(values), 1))

    @classmethod
    def wide(cls, values: Floats) -> "FixedPoint":
        """(rows, columns) numbers of any size up to 2⁴⁰, as finely as if they were below 1."""
        low = np.rint(values * 2.0**SIGNIFICANT_BITS)
        high = np.floor(low / 2.0**LOW_BITS)  # np.divmod takes several times as long
        low -= high * 2.0**LOW_BITS
        return cls(high=high.astype(np.int64), low=low.astype(np.int64), fraction_bits=SIGNIFICANT_BITS)

    def floats(self) -> Floats:
        """Each rounded once, to the nearest float."""
        whole = self.low if self.high is None else self.high * 2.0**LOW_BITS + self.low
        return np.multiply(whole, 2.0**-self.fraction_bits, order="C")

    def added(self, add: Callable[[Ints], Ints]) -> "FixedPoint":
        """With `add` applied to both halves, and the carry moved so that more can be added."""
        low = add(self.low)
        high = low >> LOW_BITS
        if self.high is not None:
            high += add(self.high)
        return FixedPoint(high=high, low=low & LOW_MASK, fraction_bits=self.fraction_bits)


def fraction_bits(largest: float) -> int:
    return SIGNIFICANT_BITS - math.ceil(math.log2(largest))


def to_integers(values: Floats, fraction_bits: int) -> Ints:
    return np.asarray(np.rint(values * 2.0**fraction_bits), np.int64)


@dataclass(frozen=True, eq=False)
class Tally:
    """Named sums, with a row for each cell and group that received something.

    A group is a fixed set of ids. Cells are for a statistic that sorts its signals; the others have only one.
    """

    workers: int
    keys: Ints  # (rows,) cell·MAX_GROUPS + group, rising
    tables: Mapping[str, FixedPoint]
    abstentions: Counter[int] = field(default_factory=Counter)  # by reason; they are not among `workers`

    @property
    def signals(self) -> int:
        return self.workers + self.abstentions.total()

    @classmethod
    def empty(cls) -> "Tally":
        return cls(0, np.zeros(0, np.int64), {})

    @classmethod
    def of(
        cls, workers: int, groups: Ints, tables: Mapping[str, FixedPoint], cells: Ints | int = 0
    ) -> "Tally":
        """Add up the tables' rows by group and cell. A worker has at most one row in each cell."""
        if workers > MOST_ADDENDS:
            raise ValueError(f"a tally starts from at most {MOST_ADDENDS} workers; merge several")
        narrow = all(table.low.shape[1] <= NARROW for table in tables.values())
        keys, add = _adding_by_key(cells, groups, narrow)
        return cls(workers, keys, {name: table.added(add) for name, table in tables.items()})

    @classmethod
    def merge(cls, tallies: Iterable["Tally"]) -> "Tally":
        tallies = [tally for tally in tallies if tally.signals]
        if len(tallies) == 1:
            return tallies[0]
        parts, abstentions = [own for own in tallies if own.workers], Counter[int]()
        for own in tallies:
            abstentions += own.abstentions
        if len(parts) < 2:
            return replace(parts[0] if parts else cls.empty(), abstentions=abstentions)
        # A stable sort merges rising runs in linear time; np.unique takes thirty times as long.
        keys = np.concatenate([part.keys for part in parts])
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        is_first = np.diff(keys, prepend=-1) > 0
        places = np.empty_like(order)
        places[order] = np.cumsum(is_first) - 1
        rows = np.split(places, np.cumsum([len(part.keys) for part in parts[:-1]]))
        keys = keys[is_first]
        tables = {name: _merged([p.tables[name] for p in parts], rows, len(keys)) for name in parts[0].tables}
        return cls(sum(part.workers for part in parts), keys, tables, abstentions)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally.merge([self, other])

    def __getitem__(self, name: str) -> Floats:
        """(rows, columns)."""
        return self.tables[name].floats()

    @cached_property
    def groups(self) -> Ints:
        return self.keys % MAX_GROUPS

    @cached_property
    def cells(self) -> Ints:
        return self.keys // MAX_GROUPS

    def with_tables(self, tables: Mapping[str, FixedPoint]) -> "Tally":
        """With more sums, which already have a row for each key."""
        return replace(self, tables={**self.tables, **tables})

    def leaving_out(self, groups: Ints) -> "Tally":
        """Without these groups' sums. The count of workers stays."""
        kept = ~np.isin(self.groups, groups)
        tables = {name: table.added(lambda half: half[kept]) for name, table in self.tables.items()}
        return Tally(self.workers if kept.any() else 0, self.keys[kept], tables)

    def without_groups(self) -> "Tally":
        """Everything in one row."""
        tables = {
            name: table.added(lambda half: half.sum(axis=0)[None]) for name, table in self.tables.items()
        }
        return Tally(self.workers, np.zeros(1, np.int64), tables)


def _merged(parts: list[FixedPoint], rows: list[Ints], size: int) -> FixedPoint:
    """Each part's rows added into their places among `size`."""
    columns = parts[0].low.shape[1]
    high, low = (np.zeros((size, columns), np.int64, "F" if columns <= NARROW else "C") for _ in range(2))
    for part, places in zip(parts, rows, strict=True):
        for total, half in (high, part.high), (low, part.low):
            if half is None:
                continue
            if columns <= NARROW:
                _add_columns(total, places, half)
            else:
                total[places] += half
    high += low >> LOW_BITS
    low &= LOW_MASK
    return replace(parts[0], high=high, low=low)


def _add_columns(total: Ints, places: Ints, table: Ints) -> None:
    if table.any():
        for column, values in zip(total.T, table.T, strict=True):
            np.add.at(column, places, values)


def _adding_by_key(cells: Ints | int, groups: Ints, narrow: bool) -> tuple[Ints, Callable[[Ints], Ints]]:
    """The distinct keys in order, and a function that adds up the rows of a table that share a key."""
    width = int(groups.max()) + 1
    size = (int(np.max(cells)) + 1) * width
    if narrow and size <= 8 * len(groups):  # a table with a row for every possible key needs no sort
        places, seen = cells * width + groups, np.zeros(size, bool)
        seen[places] = True
        found = np.flatnonzero(seen)

        def add(table: Ints) -> Ints:
            total = np.zeros((table.shape[1], size), np.int64)
            _add_columns(total.T, places, table)
            return total.take(found, axis=1).T

        return found + found // width * (MAX_GROUPS - width), add

    keys = cells * MAX_GROUPS + groups
    # numpy sorts 16-bit keys by radix, several times faster.
    order = np.argsort(keys.astype(np.uint16), kind="stable") if keys.max() < 1 << 16 else np.argsort(keys)
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    return keys[order[starts]], lambda table: np.add.reduceat(table.take(order, axis=0), starts, axis=0)
