"""A table's file, which can be opened again and again even if it is a pipe."""

import gzip
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from fedshot.errors import InputError

GZIP, PARQUET, ZIP = b"\x1f\x8b", b"PAR1", b"PK\3\4"


@dataclass(frozen=True)
class File:
    name: str
    start: bytes  # the first four, which tell the format
    content: bytes | None = None  # of a pipe

    @classmethod
    def open(cls, path: str) -> "File":
        if path == "-":
            content = sys.stdin.buffer.read()
            return cls("standard input", content[:4], content)
        with Path(path).open("rb") as file:
            start = file.read(4)
            return cls(path, start, None if file.seekable() else start + file.read())

    @property
    def gzipped(self) -> bool:
        return self.start.startswith(GZIP)

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        with Path(self.name).open("rb") if self.content is None else io.BytesIO(self.content) as file:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if self.gzipped else file

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        """Bytes that are not UTF-8 become surrogates, since they may be in a column that is not wanted."""
        with self.binary() as file, io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="") as text:
            yield text


def not_text(name: str) -> InputError:
    return InputError(f"{name} is neither Parquet nor UTF-8 text; save it as CSV in UTF-8")
