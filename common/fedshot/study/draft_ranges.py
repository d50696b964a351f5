"""[analyst] The range, centre and spread that a draft gives to a numeric column."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal
from typing import Any

import numpy as np

from fedshot.arrays import Floats
from fedshot.models import Model

# A range drafted for sites that were not seen grows by this many of its own widths at each end. Fewer stop
# sites whose skewed columns reach further, and more let a wrong unit or a code such as -999 through.
WIDTHS_TO_SPARE = 10


def numeric_facts(values: Floats) -> dict[str, Any]:
    """To two significant digits of the spread, with the range rounded outward."""
    low, high = float(values.min()), float(values.max())
    spread = float(values.std())
    if low == high or not spread:
        return {"range": (low, high), "centre": low, "spread": 0.0}
    return {
        "range": (_rounded(low, spread, ROUND_FLOOR), _rounded(high, spread, ROUND_CEILING)),
        "centre": _rounded(float(values.mean()), spread),
        "spread": _rounded(spread, spread),
    }


def response_facts(y: Floats, model: Model) -> dict[str, Any]:
    """The centre of a rare outcome or a low count keeps two digits of its own, for its logarithm matters."""
    facts, mean = numeric_facts(y), float(y.mean())
    rarity = mean
    if model.has_binary_labels:
        facts["range"], rarity = (0.0, 1.0), min(mean, 1 - mean)
    if not model.scaled and 0 < rarity < facts["spread"]:
        facts["centre"] = _rounded(mean, rarity)
    return facts


def widened(facts: dict[str, Any], values: Floats, model: Model | None = None) -> dict[str, Any]:
    """With room for other sites' values. `model` is given for the response, whose values it limits."""
    low, high = facts["range"]
    is_yes_no = model.has_binary_labels if model else bool(np.isin(values, (0, 1)).all())
    if is_yes_no:
        low, high = 0.0, 1.0
    else:
        room = WIDTHS_TO_SPARE * ((high - low) or abs(high) or 1.0)
        low, high = _rounded(low - room, room, ROUND_FLOOR), _rounded(high + room, room, ROUND_CEILING)
        if model and model.bad_labels(np.array([-1.0])):
            low = max(low, 0.0)
    # A column that is constant here says nothing of how it varies among sites.
    return (facts if facts["spread"] else {}) | {"range": (low, high)}


def _rounded(value: float, scale: float, direction: str = ROUND_HALF_EVEN) -> float:
    step = Decimal(1).scaleb(math.floor(math.log10(scale)) - 1)
    return float(Decimal(repr(value)).quantize(step, direction, Context(prec=400))) + 0.0  # never -0.0
