"""What the deployment tests share."""

import shutil
import subprocess
import tarfile
from io import BytesIO
from pathlib import Path

import numpy as np

import fedshot
from calls import csv_file, table
from fedshot.study.draft import draft_study
from fedshot.study.file import load_study, write_study
from harness import unavailable

ROOT = Path(__file__).parents[2]
DEAD_PROXY = "http://127.0.0.1:9"


def need(*programs):
    for program in programs:
        if shutil.which(program) is None:
            unavailable(f"{program} is not installed")


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=500, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def write_case(folder, ids, rows_each, **keys):
    """all.csv, rows/ID.csv and study.toml. Returns the estimate that any deployment of them must give."""
    columns = table(len(ids) * rows_each) | {"site": np.tile(ids, rows_each)}
    csv_file(folder / "all.csv", columns)
    if rows_each > 1:
        (folder / "rows").mkdir()
        for worker in ids:
            csv_file(folder / f"rows/{worker}.csv", {c: columns[c][columns["site"] == worker] for c in "xy"})
    write_study(draft_study(columns, "y ~ x", worker_column="site", **keys), folder / "study.toml")
    return rehearsed(folder)


def rehearsed(folder):
    return fedshot.fit(load_study(folder / "study.toml"), folder / "all.csv").result.estimate


def files_in(container, folder):
    """By their paths inside the folder. The container need not be running."""
    with tarfile.open(fileobj=BytesIO(b"".join(container.get_archive(folder)[0]))) as tar:
        return {e.name.partition("/")[2]: tar.extractfile(e).read() for e in tar if e.isfile()}
