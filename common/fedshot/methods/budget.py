"""What statistics assume when they choose a default budget, or say which is too small."""

FLEET_BITS = 64  # for each coefficient: the most that a fleet's default budget should be
FINE_BITS = 16  # for each number: from here on, rounding is lost in the sampling error of any worker
SIZE_BITS = 3  # for each block, to say roughly how large its numbers are
