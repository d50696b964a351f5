"""What users stored with a released version opens whole in this one."""

import gzip
import json
import re
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

import fedshot
from calls import FIXTURES
from fedshot.methods import build_estimator
from fedshot.protocol.noise import worker_keys
from fedshot.protocol.plan import Plan
from fedshot.protocol.reading import read_rows
from fedshot.protocol.steps import encode_rows
from fedshot.protocol.wire import split_ids
from fedshot_server import combine, read_result
from fedshot_worker import Client, encode, read_signal_files
from harness import run, run_json
from made_up import numbers

RELEASED = FIXTURES / "released"
STUDIES = sorted(path.parent.name for path in RELEASED.glob("*/study.toml"))
every_study = pytest.mark.parametrize("name", STUDIES)


def frozen(name):
    return json.loads((RELEASED / name / "result.json").read_text())


def unpacked(name, stage, folder):
    (folder / "state.db").write_bytes(gzip.decompress((RELEASED / name / f"{stage}.db.gz").read_bytes()))
    return folder / "state.db"


def stored(state, query):
    with closing(sqlite3.connect(state)) as database:
        return database.execute(query).fetchall()


def plans_in(state):
    return [
        Plan.from_bytes(data) for (data,) in stored(state, "SELECT plan FROM fedshot_plans ORDER BY wave")
    ]


def assert_near_the_frozen_result(result, name):
    expected = frozen(name)
    assert (result.method, result.workers, result.bits) == tuple(
        map(expected.get, ["method", "workers", "bits"])
    )
    assert result.reliable == expected["reliable"], result.findings
    errors = numbers(expected["std_error"])
    assert (np.abs(numbers(result.estimate) - numbers(expected["estimate"])) < 0.25 * errors).all()
    ratios = numbers(result.std_error) / errors
    assert ratios.min() > 0.9
    assert ratios.max() < (1.5 if "private" in name else 1.1)  # which now allow for their long tails


def test_there_is_a_study_for_each_released_method_and_form():
    assert len(STUDIES) == 11


@every_study
def test_a_study_file_means_the_same_study(name, tmp_path):
    then = plans_in(unpacked(name, "open", tmp_path))[0]
    now = fedshot.plan_study(fedshot.load_study(RELEASED / name / "study.toml"))
    written, derived = json.loads(then.data), json.loads(now.data)
    for key in ("study", "model", "method", "admit"):
        assert derived[key] == written[key]
    assert now.bits == then.bits or now.study.has_sites  # whose default budget holds all that they measure
    assert now.settings.get("form") == then.settings.get("form")
    for key in ("origin", "basis", "unit"):
        np.testing.assert_allclose(derived[key], written[key], rtol=1e-9, atol=1e-12)


@every_study
def test_an_open_state_gives_its_result_with_no_server(name, tmp_path):
    assert_near_the_frozen_result(read_result(unpacked(name, "open", tmp_path)), name)


@every_study
def test_an_open_state_is_served_again_from_its_study_file(name, tmp_path, aggregator):
    served = aggregator(RELEASED / name / "study.toml", unpacked(name, "open", tmp_path))
    with Client(served.address) as operator:
        assert not operator.status().closed
        assert operator.close_study(force=True).workers == frozen(name)["workers"]
        assert_near_the_frozen_result(operator.result(), name)


@every_study
def test_a_closed_state_gives_exactly_the_frozen_figures(name, tmp_path, aggregator):
    state = unpacked(name, "closed", tmp_path)
    with Client(aggregator(RELEASED / name / "study.toml", state).address) as operator:
        for result in (operator.result(), read_result(state)):
            assert {key: getattr(result, key) for key in frozen(name)} == frozen(name)
            assert "Verdict" in fedshot.Fit(result).summary()


def test_the_plan_file_is_served_and_its_signal_files_are_counted(serve):
    folder = RELEASED / "surrogate-local"
    address = serve(folder / "plan.json").address
    assert run_json("relay", folder / "signals", "--server", address)["counted"] == 3
    run("close", "--server", address)
    with Client(address) as operator:
        assert_near_the_frozen_result(operator.result(), "surrogate-local")


@pytest.mark.parametrize(
    "name", [name for name in STUDIES if not re.search("private|vote|local|sites", name)]
)
def test_a_worker_answers_a_released_plan_with_the_released_codes(name, tmp_path):
    """So a fleet may hold workers of both versions. Machines differ in last bits, and so in a few codes."""
    state = unpacked(name, "open", tmp_path)
    plans = plans_in(state)
    table = read_rows(RELEASED / "rows.csv.gz", plans[0], plans[0].study.worker_column)
    places = {worker: place for place, worker in enumerate(table.ids.tolist())}
    agree = []
    for wave, joined, payloads in stored(state, "SELECT wave, workers, payloads FROM fedshot_signals"):
        estimator, ids = build_estimator(plans[wave]), split_ids(joined)
        rows = table.rows.select(np.array([places[worker] for worker in ids]))
        now = estimator.layout.unpack(encode_rows(estimator, rows, worker_keys(ids)))
        then = estimator.layout.unpack(np.frombuffer(payloads, np.uint8).reshape(len(ids), -1))
        agree += (np.abs(now - then) <= 1e-9 * estimator.layout.sizes).all(axis=1).tolist()
    assert len(agree) == frozen(name)["workers"]
    assert np.mean(agree) > 0.98


def test_a_site_answers_a_released_plan_beside_released_signals():
    """A site may expand its loss wherever it likes, so its codes can differ from the released ones."""
    folder = RELEASED / "surrogate-local"
    plan, (replaced, *kept) = Plan.from_file(folder / "plan.json"), read_signal_files([folder / "signals"])
    table = pd.read_csv(RELEASED / "rows.csv.gz")
    own = encode(table[table[plan.study.worker_column] == replaced.worker], replaced.worker, plan)
    assert_near_the_frozen_result(combine(plan, [own, *kept]), "surrogate-local")
