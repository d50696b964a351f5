"""The block "rows": a worker's number of rows, which like all else about them is inside its budget."""

from collections.abc import Sequence

import numpy as np

from fedshot import limits
from fedshot.arrays import Floats, Ints
from fedshot.errors import InputError
from fedshot.models.objective import Objective
from fedshot.protocol.blocks import Block, Integer
from fedshot.protocol.sums import Sums
from fedshot.study import Study

# A worker may hold this many times the declared `max_rows`. That costs two bits, and bounds a false claim.
ROOM_TO_GROW = 4


def rows_block(study: Study) -> Integer:
    return Integer(
        name="rows", lowest=1, highest=ROOM_TO_GROW * study.most_rows if study.max_rows else limits.MAX_ROWS
    )


def rows_for_ridge(study: Study) -> list[Integer]:
    """For a statistic that needs the count only to weigh the penalty against the summed loss."""
    if not study.ridge:
        return []
    return [Integer(name="rows", lowest=1, highest=1) if study.max_rows == 1 else rows_block(study)]


def measure_rows(objective: Objective, blocks: Sequence[Block]) -> dict[str, Ints]:
    """[worker] The block's values, if it is among these."""
    for block in blocks:
        if isinstance(block, Integer) and block.name == "rows":
            if objective.rows > block.highest:
                raise InputError(
                    f"this worker has {objective.rows} rows, "
                    f"and the study's `max_rows` leaves room for {block.highest}"
                )
            return {"rows": np.full(objective.workers, objective.rows)}
    return {}


def rows_by_group(sums: Sums, study: Study) -> Floats:
    """[aggregator] As they were counted, or else as the study declares them."""
    return sums.blocks.get("rows", sums.group_sizes * study.mean_rows)


def counted_rows(sums: Sums) -> int | None:
    """[aggregator] In all, if the signals count them."""
    return round(float(sums.total("rows"))) if "rows" in sums.blocks else None
