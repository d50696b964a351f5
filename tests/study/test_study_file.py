import numpy as np
import pytest

from fedshot import InputError, draft_study, fit, load_study, plan_study, write_study
from fedshot.study import Column
from fedshot.study.file import parse_settings

STUDY = """\
formula = "y ~ x + C(month)"
workers = 500
[columns]
y = { range = [0, 10] }
x = { range = [-1, 1], centre = 0.2, spread = 0.5 }
month = { levels = [1, 2], counts = [30, 70] }
"""


@pytest.fixture
def load(tmp_path):
    def load(text=STUDY, *settings):
        (tmp_path / "study.toml").write_bytes(text.encode())
        return load_study(tmp_path / "study.toml", parse_settings(settings))

    return load


def test_a_draft_from_one_sites_table_admits_sites_of_any_size():
    table = {"y": np.arange(500.0) % 7, "x": np.arange(500.0) % 11}
    study = draft_study(table, "y ~ x", workers=2)
    assert fit(study, table | {"site": np.arange(500) % 2}, worker_column="site").reliable


def test_a_draft_holds_only_coarse_facts_about_single_columns():
    price = np.array([1234.567, 1500.123, 1801.999, 1422.2])
    table = {
        "price": price,
        "area": np.exp([1.234, 2.345, 3.456, 2.0]),
        "shop": list("abaa"),
        "id": list("pppq"),
    }
    study = draft_study(table, "price ~ np.log(area) + shop", worker_column="id", family="huber")
    assert study.columns == {
        "price": Column(range=(1230, 1810), centre=1490, spread=200),
        "log(area)": Column(range=(1.23, 3.46), centre=2.26, spread=0.8),
        "shop": Column(levels=("a", "b"), counts=(3, 1)),
    }
    assert (study.workers, study.mean_rows, study.max_rows) == (2, 2, 3)
    assert study.threshold == pytest.approx(1.345 * 200)
    assert (study.box, study.radius) == (None, None)


@pytest.mark.parametrize(("ones", "centre"), [(7, 0.00023), (29_993, 0.99977)])
def test_a_rare_outcome_keeps_two_digits(ones, centre):
    assert (
        draft_study({"y": np.arange(30_000) < ones}, "y ~ 1", family="logistic").columns["y"].centre == centre
    )


def test_a_written_study_reads_back_and_shows_whom_it_trusts(tmp_path):
    table = {"y": [1.0, 2.0, 4.0], 'a "b".c': ["x\n# y", "é", "é"]}
    path = tmp_path / "study.toml"
    for keys in (
        {},
        {"epsilon": 2.0, "refine": False, "box": (0, 1), "deadline": "2030-01-01T12:00:00+02:00"},
    ):
        study = draft_study(table, 'y ~ `a "b".c`', **keys)
        write_study(study, path)
        assert load_study(path) == study
        text = path.read_text(encoding="utf-8")
        assert ("aggregator is trusted" in text, "\nepsilon = 2.0" in text) == (not keys, bool(keys))


@pytest.mark.parametrize("text", ["\ufeff" + STUDY, STUDY.replace("\n", "\r\n"), STUDY.replace("\n", "\r")])
def test_a_study_saved_by_another_editor(load, text):
    assert load(text) == load()


@pytest.mark.parametrize("listed", ['["a", "007", 12]', "[a,007,12]", "a, 007, 12"])
def test_sites_give_the_number_of_workers(load, listed):
    study = load(STUDY.replace("workers = 500", ""), f"sites={listed}")
    assert (study.sites, study.workers) == (("a", "007", "12"), 3)


def test_a_written_list_of_sites_can_be_edited_alone(tmp_path):
    path = tmp_path / "study.toml"
    study = draft_study({"y": [1.0, 2.0, 4.0]}, "y ~ 1", sites=["a", "b"])
    write_study(study, path)
    assert load_study(path) == study
    path.write_text(path.read_text().replace('"b"]', '"b", "c"]'))
    assert load_study(path).workers == 3


def test_settings_win_over_the_file(load):
    settings = ["workers=1e4", "refine=False", "method=mre-c", "columns.x.range=[-5, 5]"]
    study = load(STUDY, *settings, "columns.month.levels=[1, 2, 3]")
    assert (study.workers, study.refine, study.method) == (10_000, False, "mre-c")
    assert study.columns["x"] == Column(range=(-5, 5), centre=0.2, spread=0.5)
    assert study.columns["month"] == Column(levels=("1", "2", "3"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("workers", "wokers", "unknown key 'wokers'; did you mean 'workers'"),
        ("workers = 500", "method = 'mrec'", "did you mean 'mre-c'"),
        ("workers = 500", "family = 'LOGISTIC'", "did you mean 'logistic'"),
        ("C(month)", "C(mnth)", "unknown column 'mnth'; did you mean 'month'"),
        ("centre", "center", "column 'x': unknown key 'center'; did you mean 'centre'"),
        ("spread = 0.5", "bits = 64", "move 'bits' above"),
        ("500", "0", "workers: expected int >= 1"),
        ("500", "'many'", "workers: expected int"),
        ("500", "", "not valid TOML.*line 2"),
        ("formula", "# formula", "missing key formula"),
        ("[0, 10]", "[10, 0]", r"column 'y': range must be \[lowest, highest\]"),
        ("[0, 10]", "[0, inf]", "finite"),
        ("0.2", "nan", "centre"),
        ("0.5", "-1", "spread"),
        ("[30, 70]", "[30]", "1 counts for 2 levels"),
        ("[1, 2]", "[1, 1.0]", "each level once"),
        ("C(month)", "C(x)", "no levels for 'x'"),
        ("workers = 500", "mean_rows = 9\nmax_rows = 3", "below mean_rows"),
        ("workers = 500", "sites = []", "at least one id"),
        ("workers = 500", "sites = 'a'", "at least one id"),
        ("workers = 500", "sites = ['a', '']", "'' is no worker id"),
        ("workers = 500", f"sites = ['{'é' * 33}']", "1 to 64 bytes"),
        ("workers = 500", r'sites = ["a\u0000"]', "no NUL"),
        ("workers = 500", "sites = [1.10]", "1.1 is neither text nor a whole number"),
        ("workers = 500", "sites = [7, '7']", "lists '7' 2 times"),
        ("500", "3\nsites = ['a', 'b']", "workers is 3, and sites lists 2"),
        ("workers = 500", "deadline = 2030-01-01T00:00:00", "deadline: .*timezone"),
    ],
)
def test_a_bad_study_is_explained(load, old, new, message):
    with pytest.raises(InputError, match=message):
        plan_study(load(STUDY.replace(old, new)))
