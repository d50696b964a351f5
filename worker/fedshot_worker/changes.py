"""What a worker does when its rows are no longer those from which its saved signal was made."""

from typing import Literal

from fedshot.errors import FedshotError, InputError

# Stop before anything is sent; send the saved signal; or make a new one from the present rows.
IfChanged = Literal["refuse", "keep", "replace"]

ANOTHER_TABLE = "if this is another table, give its rows ids of their own with --id-prefix NAME"
NAMED_IDS = 200  # in one message


def rows_changed(first: bytes, workers: int, numbered: bool, epsilon: float | None) -> InputError:
    others = f" and {workers - 1:,} more" if workers > 1 else ""
    cost = f", which spends epsilon {epsilon:g} again" if epsilon else ""
    ways = [
        *([ANOTHER_TABLE] if numbered else []),
        "to send what was saved, add --if-changed keep",
        f"to make a new signal{cost}, add --if-changed replace "
        "(the operator must `fedshot withdraw` one that was counted)",
    ]
    return InputError(
        f"the rows of worker {first.decode()!r}{others} have changed since a signal was saved "
        f"for this study: {'; '.join(ways)}"
    )


class RowNumberTaken(FedshotError):
    """Signals under an epsilon or in waves differ from run to run, so this may even be the same table."""

    def __init__(self, worker: bytes, counted: int, first_counted: list[bytes]) -> None:
        """The last two are about the row numbers that were still free, and that this run has taken."""
        super().__init__(worker, counted, first_counted)  # so that it can pass between processes
        self.worker, self.counted, self.first_counted = worker, counted, first_counted[:NAMED_IDS]

    def __str__(self) -> str:
        extent, undo = "with nothing counted", ""
        if self.counted:
            extent = f"after {self.counted:,} signal(s) were counted"
            named = b", ".join(self.first_counted).decode()
            if self.counted > len(self.first_counted):
                named += " and more"
            undo = f", and have the operator `fedshot withdraw` those, or they will count twice ({named})"
        return (
            f"CONFLICT: another signal was counted under the row number {self.worker.decode()!r}, so the "
            f"fleet stopped {extent}: {ANOTHER_TABLE}{undo}; "
            "if it is the same one, add --if-changed keep to send the rest"
        )
