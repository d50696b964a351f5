"""[analyst] How the quantised uplink spends the budget.

Integers take the bits that they need. The rest is shared so that every entry gets the same width, plus one
bit for each doubling of its block's importance. That equalises the cost of their rounding errors.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from fedshot.protocol.blocks import Block, Gram, Magnitude, RowSum, Vector, integer_bits
from fedshot.protocol.plan import Plan
from fedshot.protocol.triangles import triangle_entries
from fedshot.uplinks.carriers import FLOATING_EXPONENT_BITS
from fedshot.uplinks.factor import full_rank
from fedshot.uplinks.quantiser import WIDEST_ENTRY, Quantiser

USUAL_EXPONENT_BITS = 4  # set aside for each block while sharing; its quantiser makes the exact choice
# A factor loses rows until its entries have this many bits. A lower rank adds noise to the curvature, but
# coarser entries would hide its weak directions.
FACTOR_WIDTH = 6


def allocate(draft: Plan, blocks: Sequence[Block], magnitudes: Mapping[str, Magnitude]) -> dict[str, Any]:
    """The settings: under each block's key a quantiser, or a width for row sums; and any Gram's rank."""
    bits = draft.bits - integer_bits(blocks)
    row_sums = [block for block in blocks if isinstance(block, RowSum)]
    if row_sums:  # a signal that has these has nothing else to share with
        width = (bits - FLOATING_EXPONENT_BITS * len(row_sums)) // sum(block.entries for block in row_sums)
        return {block.key: min(width, WIDEST_ENTRY) for block in row_sums}

    real = [block for block in blocks if isinstance(block, Vector | Gram)]
    settings: dict[str, Any] = {}
    rank = 0
    for block in real:
        if isinstance(block, Gram):
            settings["rank"] = rank = _rank(draft, block, bits, real, magnitudes)
    for block, share in zip(real, _shares(bits, real, rank, magnitudes), strict=True):
        if block.key not in settings:  # blocks with one key are alike, and the first has the smallest share
            size = magnitudes[block.name]
            scales = np.broadcast_to(size.scales, _entries(block, rank))
            quantiser = Quantiser.within(
                share, scales, smallest=size.smallest, largest=size.largest, bounded=size.bounded
            )
            settings[block.key] = msgspec.to_builtins(quantiser)
    return settings


def _rank(
    draft: Plan, gram: Gram, bits: int, blocks: Sequence[Vector | Gram], magnitudes: Mapping[str, Magnitude]
) -> int:
    rank = full_rank(draft, gram)
    while gram.sketchable and rank > 1 and _common_width(bits, blocks, rank, magnitudes) < FACTOR_WIDTH:
        rank -= 1
    return rank


def _shares(
    bits: int, blocks: Sequence[Vector | Gram], rank: int, magnitudes: Mapping[str, Magnitude]
) -> list[int]:
    """Each block's bits. The last takes what rounding down has left."""
    width, shares = _common_width(bits, blocks, rank, magnitudes), []
    for place, block in enumerate(blocks, 1):
        later = blocks[place:]
        available = min(bits - sum(other.fewest_bits for other in later), block.most_bits or bits)
        fair = USUAL_EXPONENT_BITS + _entries(block, rank) * (width + _extra_width(block, magnitudes))
        shares.append(min(max(int(fair + 1e-9), block.fewest_bits), available) if later else available)
        bits -= shares[-1]
    return shares


def _common_width(
    bits: int, blocks: Sequence[Vector | Gram], rank: int, magnitudes: Mapping[str, Magnitude]
) -> float:
    set_aside = sum(USUAL_EXPONENT_BITS + _entries(b, rank) * _extra_width(b, magnitudes) for b in blocks)
    return (bits - set_aside) / sum(_entries(block, rank) for block in blocks)


def _extra_width(block: Vector | Gram, magnitudes: Mapping[str, Magnitude]) -> float:
    return math.log2(magnitudes[block.name].importance)


def _entries(block: Vector | Gram, rank: int) -> int:
    return triangle_entries(block.columns, rank) if isinstance(block, Gram) else block.entries
