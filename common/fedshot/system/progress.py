"""How long work reports its progress."""

from collections.abc import Callable

Advance = Callable[[int], None]  # takes the number of steps just done


def ignore_progress(steps: int) -> None:
    pass
