"""What the two readers of delimited rows are told, and what they give back."""

from collections.abc import Callable
from dataclasses import dataclass

from fedshot.errors import InputError
from fedshot.table.columns import Values


@dataclass(frozen=True)
class Dialect:
    name: str  # of the file
    delimiter: str
    mark: str  # the decimal mark
    width: int  # fields in a row
    wanted: list[int]  # the positions to read
    numeric: list[int]  # those that should be numbers; any that is not comes back as text

    def ragged(self, line: str, fields: int) -> InputError | None:
        """The error for a line of the wrong width, unless it is blank."""
        if not line.strip(f"{self.delimiter} \t`\x1a"):
            return None
        return InputError(
            f"{self.name}: the line {line[:60]!r} has {fields} fields, and the header has {self.width}"
        )


@dataclass(frozen=True)
class Body:
    columns: list[Values]  # the wanted ones
    first_cell: Callable[[int], str]  # of a row; it tells a blank row, or one of totals, from a row of data
    last_cell: str  # of the file
