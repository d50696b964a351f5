"""How a worker notices that its rows have changed."""

import numpy as np
import pytest

from fedshot.api import plan_study
from fedshot.protocol.reading import read_rows
from fedshot.study.draft import draft_study
from fedshot.table.transforms import TRANSFORMS

RNG = np.random.default_rng(0)
TABLE = {
    "id": np.array(list("abc") * 20),
    "kind": RNG.choice(["p", "q", "r"], 60),
    **{name: RNG.uniform(1, 2, 60) for name in "xy"},
}


def digests_of(table, plan):
    return read_rows(table, plan, "id", with_digests=True).digests


@pytest.mark.parametrize("function", ["log", "log2", "log10", "log1p", "exp", "sqrt"])
def test_a_digest_does_not_depend_on_the_last_bit_of_a_transform(function, monkeypatch):
    plan = plan_study(draft_study(TABLE, f"{function}(y) ~ {function}(x) * kind"))
    here, exact = digests_of(TABLE, plan), TRANSFORMS[function]
    monkeypatch.setitem(TRANSFORMS, function, lambda x: np.nextafter(exact(x), 9))
    assert digests_of(TABLE, plan).tolist() == here.tolist()


@pytest.mark.parametrize("column", ["x", "y", "kind"])
def test_a_changed_cell_changes_the_digest_of_its_worker_alone(column):
    plan = plan_study(draft_study(TABLE, "y ~ log(x) + kind"))
    corrected = TABLE[column].copy()
    corrected[4] = next(value for value in corrected if value != corrected[4])
    changed = digests_of(TABLE | {column: corrected}, plan) != digests_of(TABLE, plan)
    assert changed.tolist() == [False, True, False]
