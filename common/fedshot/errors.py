"""The errors that users see, as one line and no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class FedshotError(Exception):
    """Something failed. The command line exits with 1."""


class InputError(FedshotError, ValueError):
    """A study, table, plan or option is wrong. The command line exits with 2."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one as a suggestion."""
    choices = list(known)
    nearest = get_close_matches(name, choices, n=1) or get_close_matches(name.swapcase(), choices, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices[:20])}"
    return InputError(f"unknown {kind} {name!r}; {hint}")
