"""Stated limits on a study and its plans. Input past one is refused before any work is done."""

MAX_COEFFICIENTS = 128
MAX_BITS = 1 << 22
MAX_LEVELS = 1_000  # of one categorical column
MAX_WORKERS = 10**9
MAX_ROWS = 10**9  # of one worker
MAX_PLANS = 200  # of one study
MAX_PLAN_BYTES = 3 << 20
MAX_ID_BYTES = 64
