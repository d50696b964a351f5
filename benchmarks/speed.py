"""The table of docs/performance.md: each cost beside a yardstick from the same run.

make bench, or make bench PARTS="submit send" for some of it.
"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import fitting
import serving
import simulation

PARTS = {
    "api": fitting.python_api,
    "fit": fitting.fit_command,
    "site": fitting.site,
    "simulate": simulation.methods,
    "worker": simulation.one_worker,
    "send": serving.send,
    "flower": serving.beside_flower,
    "bytes": serving.wire_bytes,
    "submit": serving.submit,
    "batch": serving.batch,
    "fleet": serving.fleets,
    "scale": serving.scale,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"no part is called {unknown.pop()}; the parts are {', '.join(PARTS)}")
    print("| Work | CPU | MB | Yardstick | Ratio | Target |\n|---|--:|--:|---|--:|---|")
    for name in sys.argv[1:] or PARTS:
        with TemporaryDirectory() as scratch:
            os.environ["FEDSHOT_OUTBOX"] = scratch
            for cells in PARTS[name](Path(scratch)):
                print(f"| {' | '.join(cells)} |", flush=True)
