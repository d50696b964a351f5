"""Stated limits on a study and its plans. Input past one is refused before any work is done."""

MAX_COEFFICIENTS = 128
MAX_BITS = 1 << 24
MAX_LEVELS = 1_000  # of one categorical column
MAX_WORKERS = 10**9
MAX_ROWS = 10**9  # of one worker
MAX_PLANS = 200  # of one study
MAX_ROUNDS = 100  # of one rehearsal
MAX_PLAN_BYTES = 3 << 20
MAX_ID_BYTES = 64
MAX_FORMULA_LENGTH = 10_000
MAX_VALUE = 1e30  # in size, of a number in a table

# The service
MAX_MESSAGE_BYTES = 4 << 20
MAX_BATCH_SIGNALS = 1 << 16
MAX_QUEUED_CALLS = 20_000  # waiting for the disk, or for a plan
MAX_QUEUED_BYTES = 32 << 20
