"""How long a study with waves has stood still while a worker waits."""

import time
from collections.abc import Callable


class Quiet:
    """Each replica keeps its own: any one that has told a worker to wait can end the wave.

    A restart forgets who waits, and they remind it when they ask again. So time spent down, when no signal
    could arrive, never ends a wave.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._since = clock()
        self._latest_turn = -1.0  # of all workers told to wait, whether on the line or asleep
        self._crowded = False  # someone waits because the latest plan has been handed out often enough
        self.handed_out = 0

    def restart_timer(self) -> None:
        """A signal or a plan has arrived, or none could."""
        self._since = self._clock()

    def new_plan(self) -> None:
        self._crowded, self.handed_out = False, 0
        self.restart_timer()

    def add_waiter(self, turn: float, admit: float) -> None:
        if not self._someone_waits(admit):
            self.restart_timer()
        self._crowded |= turn < admit
        self._latest_turn = max(self._latest_turn, turn)

    def seconds(self, admit: float) -> float:
        return self._clock() - self._since if self._someone_waits(admit) else 0.0

    def _someone_waits(self, admit: float) -> bool:
        return self._crowded or self._latest_turn >= admit
