"""Plain text for terminals."""

from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """Control characters are spelt out, so that a name from a file cannot drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def aligned(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table whose first column is set to the left, and the others to the right."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = ("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in cells)
    return "\n".join(line.rstrip() for line in lines)
