from contextlib import ExitStack

import pytest

from fedshot_server import Aggregator
from service.support import PLAN, csv_file, table


@pytest.fixture
def aggregator(tmp_path):
    """aggregator(plan, state=None) serves from a thread of the test's process: far quicker than `serve`."""
    with ExitStack() as running:
        states = (tmp_path / f"aggregator-{number}.db" for number in range(100))

        def aggregator(plan=PLAN, state=None, listen="127.0.0.1:0", **options):
            return running.enter_context(Aggregator(plan, state or next(states), listen, **options))

        yield aggregator


@pytest.fixture
def rows_file(tmp_path):
    return csv_file(tmp_path / "rows.csv", table(6))
