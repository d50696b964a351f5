"""The file that each worker's container is given, by worker id."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from fedshot.errors import InputError
from fedshot.protocol.plan import Plan
from fedshot.protocol.reading import read_factors, read_rows
from fedshot.protocol.wire import checked_id
from fedshot_cli.output import note

Tables = dict[bytes, bytes | Path]


def tables_in_folder(folder: Path) -> Tables:
    """A file's name, up to its suffixes, is its worker's id."""
    tables: Tables = {}
    for path in sorted(path for path in folder.iterdir() if path.is_file() and path.name[0] != "."):
        worker = checked_id(Path(path.name.removesuffix(".gz")).stem)
        if tables.setdefault(worker, path) != path:
            raise InputError(f"{folder} has two tables for worker {worker.decode()!r}")
    if not tables:
        raise InputError(f"{folder} holds no tables")
    return tables


def split_table(path: Path, plan: Plan) -> Tables:
    """The workers that `fedshot fleet` finds, each with a Parquet file of the model's columns."""
    factors, worker_column = plan.formula.factors, plan.study.worker_column
    usable = read_factors(path, plan, factors, [*filter(None, [worker_column])])
    found = read_rows(usable.table, plan, worker_column)  # refuses bad rows before any container starts
    note(found.note)

    columns: dict[str, Any] = {f.column: usable.numbers(f.column) for f in factors if f.level is None}
    for column in dict.fromkeys(f.column for f in factors if f.level is not None):
        columns[column] = np.array(usable.labels(column).texts, object)[usable.labels(column).codes]
    owners = usable.workers(worker_column)[0] if worker_column else np.arange(len(usable))
    table = pyarrow.table(columns).take(np.argsort(owners, kind="stable"))
    tables: Tables = {}
    for worker, count, end in zip(found.ids, found.rows.counts, found.rows.counts.cumsum(), strict=True):
        pyarrow.parquet.write_table(table[end - count : end], file := io.BytesIO())
        tables[bytes(worker)] = file.getvalue()
    return tables
