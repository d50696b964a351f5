"""The closed list of transforms that a formula may apply to a column."""

from collections.abc import Callable

import numpy as np

from fedshot.arrays import Floats

FUNCTIONS: dict[str, Callable[[Floats], Floats]] = {
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
}
POWERS = {2: "square", 3: "cube", 4: "fourth"}

TRANSFORMS: dict[str, Callable[[Floats], Floats]] = {
    "identity": lambda x: x,
    "square": np.square,
    "cube": lambda x: x * x * x,
    "fourth": lambda x: np.square(x * x),
    **FUNCTIONS,
}


def variable_key(column: str, transform: str) -> str:
    """What a study calls the transformed column: "price", "log(price)" or "price**2"."""
    for power, name in POWERS.items():
        if transform == name:
            return f"{column}**{power}"
    return column if transform == "identity" else f"{transform}({column})"
