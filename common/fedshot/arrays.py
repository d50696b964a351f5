"""Names for the array types. Shapes in comments use k workers, n rows each and d coefficients."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]  # always float64; numpy's own annotations often lose the width
Ints = NDArray[np.int64]
Words = NDArray[np.uint64]
Bools = NDArray[np.bool_]
Payloads = NDArray[np.uint8]  # (k, bytes): one packed signal a row
Ids = NDArray[np.bytes_]  # worker ids in UTF-8
