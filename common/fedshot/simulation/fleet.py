"""One instance of a problem: its study, its true minimiser, and the rows of any of its workers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fedshot import limits
from fedshot.arrays import Floats, Ids, Ints, Words, spans
from fedshot.errors import InputError, unknown
from fedshot.methods.planning import first_plan
from fedshot.models.rows import Batch, Rows
from fedshot.protocol.noise import FNV_PRIME, Noise, worker_keys
from fedshot.protocol.plan import Plan
from fedshot.simulation.problems import PROBLEMS
from fedshot.study import Study
from fedshot.study.terms import ExpandedFormula, Factor, Term

ID_DIGITS = 9
DRAWN_AT_ONCE = 1 << 16
MAX_VALUES = 1 << 24  # n·d: one worker's rows are held at once


class _Secrets(NamedTuple):
    parameter: Floats  # θ*
    rows_seed: int
    public_seed: int


@dataclass(frozen=True)
class SyntheticFleet:
    """m workers, numbered from 0, with n rows each.

    A worker's rows follow from the seed, the instance and its number alone, so any process can draw any part.
    """

    problem: str
    m: int
    n: int = 1
    d: int = 2
    seed: int = 0
    instance: int = 0

    def __post_init__(self) -> None:
        if self.problem not in PROBLEMS:
            raise unknown("problem", self.problem, PROBLEMS)
        bounds = {"m": limits.MAX_WORKERS, "d": limits.MAX_COEFFICIENTS, "n": MAX_VALUES // max(self.d, 1)}
        for name, most in bounds.items():
            if not 1 <= getattr(self, name) <= most:
                raise InputError(f"{name} must be between 1 and {most}, not {getattr(self, name)}")
        if self.seed < 0:
            raise InputError(f"the seed must be zero or more, not {self.seed}")

    def __len__(self) -> int:
        return self.m

    @property
    def minimiser(self) -> Floats:
        """Of the expected loss, in the order of `formula.names`."""
        return PROBLEMS[self.problem].minimiser(self._secrets.parameter)

    @cached_property
    def formula(self) -> ExpandedFormula:
        terms = tuple(Term(f"x{j}", (Factor(f"x{j}", f"x{j}"),)) for j in range(1, self.d + 1))
        offset = Factor("shift", "shift") if PROBLEMS[self.problem].offset(self.d) else None
        return ExpandedFormula(Factor("y", "y"), terms, offset)

    def study(self, **keys: Any) -> Study:
        """With any keys of the study file, such as `method` and `bits`; `workers=None` leaves m unsaid."""
        from fedshot.study.file import make_study

        problem, names = PROBLEMS[self.problem], self.formula.names
        columns = {"y": problem.response(self.d), **dict.fromkeys(names, problem.column)}
        own = {
            "formula": f"y ~ 0 + {' + '.join(names)}",
            "columns": columns,
            "seed": self._secrets.public_seed,
        }
        if offset := problem.offset(self.d):
            own["offset"], columns["shift"] = "shift", offset
        sizes = {"workers": self.m, "mean_rows": self.n, "max_rows": self.n}
        return make_study(own | sizes | problem.study | keys)

    def plan(self, **keys: Any) -> Plan:
        return first_plan(self.study(**keys), self.formula)

    def batch(self, workers: Ints) -> Batch:
        parameter, seed, _ = self._secrets
        return PROBLEMS[self.problem].draw(parameter, Noise.seeded(seed, workers.astype(np.uint64)), self.n)

    def rows(self, first: int, stop: int) -> Rows:
        """Of the workers from `first` up to `stop`."""
        return self.batch(np.arange(first, stop)).rows()

    def batches(self, workers: Ints, most_workers: int) -> Iterator[tuple[Ints, Batch]]:
        """Each is drawn only when it is wanted, so it is still in cache when it is encoded."""
        most_workers = min(most_workers, DRAWN_AT_ONCE // (self.n * (self.d + 1)))
        for first, stop in spans(0, len(workers), most_workers):
            yield np.arange(first, stop), self.batch(workers[first:stop])

    def turns(self, plan: Plan, first: int, stop: int) -> Floats:
        return plan.noise(self.keys(first, stop)).turns()

    def ids(self, first: int, stop: int) -> Ids:
        return np.array([b"%0*d" % (ID_DIGITS, number) for number in range(first, stop)], np.bytes_)

    def keys(self, first: int, stop: int) -> Words:
        """worker_keys(ids), without writing the ids out: a thousand of them share the hash of a prefix."""
        thousands = range(first // 1000, -(-stop // 1000))
        keys = worker_keys([b"%0*d" % (ID_DIGITS - 3, number) for number in thousands])
        digits = np.frombuffer(b"0123456789", np.uint8).astype(np.uint64)
        for _ in range(3):
            keys = ((keys[:, None] ^ digits) * np.uint64(FNV_PRIME)).ravel()
        return keys[first % 1000 :][: stop - first]

    @cached_property
    def _secrets(self) -> _Secrets:
        rng = np.random.default_rng([self.seed, self.instance])
        rows_seed, public_seed = rng.integers(2**53, size=2).tolist()
        return _Secrets(PROBLEMS[self.problem].parameter(rng.random(self.d)), rows_seed, public_seed)
