"""A study by e-mail: plans and signals as files, `combine`, and a second round."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import fedshot
from calls import FIXTURES
from fedshot.protocol.plan import Plan
from fedshot_worker import Fleet, encode
from harness import FLIGHTS, error_line, run, run_json
from made_up import kinds, numbers

RATES = pd.read_csv(FIXTURES / "faults" / "unlike_rates.csv")
SITES = dict(list(RATES.groupby("site")))
STUDY = """
formula = "visits ~ x"
family = "poisson"
workers = 3
downlink = false
columns.visits.range = [0, 10000]
columns.x.range = [-50, 50]
"""


def answer(plan, folder, tables=SITES):
    folder.mkdir(exist_ok=True)
    for site, rows in tables.items():
        (folder / f"{site}.signal").write_bytes(encode(rows, site, plan).to_bytes())
    return folder


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    (tmp_path / "plan.json").write_bytes(fedshot.plan_study(fedshot.load_study(tmp_path / "study.toml")).data)
    return tmp_path / "plan.json"


def test_two_rounds_by_file_give_what_the_rehearsal_gives(plan, tmp_path):
    later = tmp_path / "later.json"
    first = run_json("combine", plan, answer(plan, tmp_path / "first"), "--next", later)
    second = run_json("combine", later, *answer(later, tmp_path / "second").iterdir())
    assert [(r["round"], r["rows"], r["dropped"], r["abstained"]) for r in (first, second)] == [
        (1, 3000, 0, 0),
        (2, 3000, 0, 0),
    ]
    assert second["estimate"]["x"] == pytest.approx(0.605015, abs=1e-5)
    assert second["std_error"]["x"] == pytest.approx(0.02232, rel=0.001)

    table, options = FIXTURES / "faults" / "unlike_rates.csv", ["--worker-column", "site", "--rounds", 2]
    rehearsed = run_json("fit", table, "--study", tmp_path / "study.toml", *options)
    assert (rehearsed["round"], rehearsed["estimate"]) == (2, second["estimate"])
    assert "another plan" in error_line("combine", later, tmp_path / "first", status=2)


def test_the_coordinator_is_told_of_dropped_rows(plan, tmp_path):
    site = min(SITES)
    holed = SITES | {site: SITES[site].assign(x=lambda rows: rows.x.where(np.arange(len(rows)) >= 900))}
    assert (
        "2,100 rows; they dropped 900 more"
        in run("combine", plan, answer(plan, tmp_path / "in", holed)).stdout
    )


def test_a_copy_counts_once_and_a_bad_file_stops_everything(plan, tmp_path):
    folder, site = answer(plan, tmp_path / "in"), min(SITES)
    shutil.copy(folder / f"{site}.signal", folder / "copy.signal")
    assert run_json("combine", shutil.copy(plan, folder), folder)["workers"] == 3

    (folder / "plan.json").unlink()
    (folder / "copy.signal").write_bytes((folder / "copy.signal").read_bytes()[:-9])
    assert "copy.signal" in error_line("combine", plan, folder, status=2)

    corrected = encode(SITES[site][1:], site, plan, if_changed="replace")
    (folder / "copy.signal").write_bytes(corrected.to_bytes())
    assert f"two different signals from {site!r}" in error_line("combine", plan, folder, status=2)


def test_a_site_that_sends_again_under_another_id_is_fatal_or_refused(plan, tmp_path):
    twice = SITES | {"Again": SITES[min(SITES)]}
    result = run_json("combine", plan, answer(plan, tmp_path / "in", twice))
    assert (result["reliable"], result["findings"][0]["kind"]) == (False, "extra-workers")

    run("plan", tmp_path / "study.toml", "--set", f"sites={json.dumps(list(SITES))}", "-o", plan)
    folder = answer(plan, tmp_path / "listed")
    (folder / f"{max(SITES)}.signal").unlink()
    assert f"no signal from {max(SITES)}" in run("combine", plan, folder).stdout
    answer(plan, folder, {"Again": SITES[min(SITES)]})
    assert "'Again': UNLISTED" in error_line("combine", plan, folder, status=2)


@pytest.mark.parametrize("from_state", [False, True])
def test_a_fleet_in_waves_has_a_next_round_of_one_plan(aggregator, tmp_path, from_state):
    study = fedshot.draft_study(FLIGHTS, "arr_delay ~ dep_delay", family="huber", patience=0.05)
    served, later = aggregator(fedshot.plan_study(study), tmp_path / "first.db"), tmp_path / "later.json"
    Fleet(FLIGHTS, served.address).send(relay=True)
    source = ["--state", tmp_path / "first.db"] if from_state else ["--server", served.address]
    assert run_json("result", *source, "--next", later)["method"] == "waves"

    again = aggregator(later)
    Fleet(FLIGHTS, again.address, plan=later).send(relay=True)
    result, reference = again.result(), fedshot.fit(study, FLIGHTS).compared
    assert (result.round, kinds(result), Plan.from_file(later).has_waves) == (2, set(), False)
    gaps = (numbers(result.estimate) - numbers(reference.pooled)) / numbers(reference.pooled_std_error)
    assert abs(gaps).max() < 0.05


def test_released_signal_files_are_combined():
    folder = FIXTURES / "released" / "surrogate-local"
    result = run_json("combine", folder / "plan.json", folder / "signals")
    frozen = json.loads((folder / "result.json").read_text())
    assert result["estimate"] == pytest.approx(frozen["estimate"], rel=0.01)
