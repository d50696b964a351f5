"""`fedshot.fit`, `fedshot fit` and one large site, beside statsmodels' pooled GLM."""

import sys
from dataclasses import replace
from importlib.resources import files

import pandas as pd
import pyarrow as pa
import pyarrow.csv

import fedshot
import fedshot_worker
import pooled_glm
from fedshot.api import plan_study
from fedshot.methods import METHOD_NAMES
from fedshot.protocol.plan import Plan
from fedshot.study.draft import draft_study
from harness import FEDSHOT
from measuring import Case, at_most, call, command, row, tenfold

FLIGHTS = "air_time ~ distance + C(origin) + C(carrier)"
SHAPES = [
    Case("linear", 10, 100, 3),
    Case("logistic", 1000, 1, 2),
    Case("poisson", 10**5, 1, 1),
    Case("linear", 10**6, 1, 10),
    Case("logistic", 10**6, 1, 5),
    Case("linear", 20_000, 1, 100),
    Case("logistic", 20_000, 1, 100),
    Case("poisson", 10, 10**5, 8),
    Case("logistic", 10, 10**4, 20),
    Case("logistic", 10, 3000, 100),
    Case("logistic", 50, None, 10),
    Case("poisson", 5000, None, 10),
    Case("logistic", 1000, None, 100),
]
FLEET, SITES = Case("logistic", 10**5, 1, 3), Case("logistic", 300, 1000, 3)


def with_each_method(case):
    return [replace(case, method=method) for method in METHOD_NAMES]


def ours(case):
    table = case.table()
    return lambda: fedshot.fit(case.formula, table, **case.keys)


def theirs(case):
    table = case.table()
    return lambda: pooled_glm.pooled_glm(table, case.formula, case.family)


def on_flights(pooled):
    table = pd.read_csv(files("fedshot") / "data" / "flights.csv")
    return lambda: pooled_glm.pooled_glm(table, FLIGHTS, "linear") if pooled else fedshot.fit(FLIGHTS, table)


def python_api(folder):
    yield row(
        "`fedshot.fit`: the shipped flights", call(on_flights, False), "GLM", call(on_flights, True), limit=1
    )
    for case in SHAPES + with_each_method(FLEET) + with_each_method(SITES):
        yield row(f"`fedshot.fit`: {case}", call(ours, case), "GLM", call(theirs, case), limit=1)
    for case, grown in (Case("logistic", 10**6, 1, 2), "m"), (Case("logistic", 10, 10**5, 2), "n"):
        large = replace(case, **{grown: 10 * getattr(case, grown)})
        yield tenfold(f"`fedshot.fit`: {large}", call(ours, case, runs=1), call(ours, large, runs=1))


def glm_script(path, case):
    return command(sys.executable, pooled_glm.__file__, path, case.formula, case.family)


def fit_command(folder):
    """With start-up, reading a CSV file and the comparison fit."""
    path = folder / "rows.csv"
    for cases in [SHAPES[0]], with_each_method(FLEET), [SHAPES[4]]:
        pyarrow.csv.write_csv(pa.table(cases[0].table()), path)
        yardstick = glm_script(path, cases[0])
        for case in cases:
            options = [f"--{key.replace('_', '-')}={value}" for key, value in case.keys.items()]
            cost = command(*FEDSHOT, "fit", path, "--formula", case.formula, *options)
            yield row(f"`fit`: {case}", cost, "GLM script", yardstick)


def encoding(case, plan_data, outbox):
    table = case.table()
    return lambda: fedshot_worker.encode(table, "site", Plan.from_bytes(plan_data), outbox=outbox)


def drawing(case):
    return case.table


def site(folder):
    """One of ten sites."""
    for family in ("linear", "logistic"):
        case = Case(family, 1, 10**6, 50, "surrogate")
        table = case.table()
        study = draft_study(table, case.formula, **case.keys, workers=10)
        plan = plan_study(study)
        cost, drawn = call(encoding, case, plan.data, folder), call(drawing, case)
        yield row(f"`fedshot_worker.encode`: {case}", cost, "drawing", drawn, at_most(cost.seconds, 3, "s"))
        table.to_parquet(folder / "site.parquet", compression=None, use_dictionary=False)
        pyarrow.csv.write_csv(pa.table(table), folder / "site.csv")
        (folder / "plan.json").write_bytes(plan.data)
        for name in ("site.parquet", "site.csv"):
            options = ["--id", name, "--plan", folder / "plan.json", "-o", folder / "signal"]
            cost = command(*FEDSHOT, "encode", folder / name, *options)
            yield row(f"`encode {name}`: {case}", cost, "drawing", drawn, at_most(cost.seconds, 3, "s"))
