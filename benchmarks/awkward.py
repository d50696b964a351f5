"""Ordinary but awkward studies, each made up from its seed alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

FAMILIES = ["linear", "logistic", "poisson", "huber"]
MOST_ROWS = 300_000


@dataclass(frozen=True)
class Case:
    name: str
    table: pd.DataFrame
    formula: str
    keys: dict[str, Any]  # of the study
    by_hand: bool  # whether the study has only wide ranges and levels, where a draft knows much more
    cut_off: float = 0.0  # the share of a column's values that its declared range leaves out
    is_sorted: bool = False  # whether workers arrive in the table's order, and none waits for its turn


def made_up_case(seed: int) -> Case:
    rng = np.random.default_rng(seed)
    family, has_sites = FAMILIES[seed % 4], rng.random() < 0.5
    sizes = _site_sizes(rng) if has_sites else _fleet_sizes(rng)
    keys = {"family": family, "worker_column": "worker"}
    keys |= _site_keys(rng) if has_sites else _fleet_keys(rng)
    small = keys.get("method") in ("mre-c", "average", "one-bit") or "epsilon" in keys
    table, eta = _columns(rng, sizes, count=int(rng.integers(1, 3 if small else 6)))
    formula = "y ~ " + " + ".join(table.columns.drop("worker"))

    # Workers differ for reasons that the model leaves out.
    eta += np.repeat(rng.normal(0, rng.choice([0, 0, 0.3, 1.0]), len(sizes)), sizes)
    table["y"] = _outcome(rng, family, eta)
    if has_sites and family in ("logistic", "poisson") and len(sizes) > 2 and rng.random() < 0.25:
        table.loc[table.worker == rng.integers(len(sizes)), "y"] = 0
    is_sorted = not has_sites and rng.random() < 0.15
    if is_sorted:
        table = table.sort_values("x0", kind="stable")
    cut_off = rng.choice([0.0002, 0.002, 0.05]) if not has_sites and rng.random() < 0.1 else 0.0
    return Case(f"seed {seed}", table, formula, keys, rng.random() < 0.5, cut_off, is_sorted)


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> int:
    return round(np.exp(rng.uniform(np.log(low), np.log(high))))


def _site_sizes(rng: np.random.Generator) -> np.ndarray:
    sites = _log_uniform(rng, 2, 70)
    usual = _log_uniform(rng, max(3, 200 / sites), min(1e5, MOST_ROWS / sites))
    return np.clip(usual * np.exp(rng.normal(0, rng.choice([0, 0.7]), sites)), 3, 1e5).astype(int)


def _fleet_sizes(rng: np.random.Generator) -> np.ndarray:
    usual = rng.choice([1, 1, 1, 5, 30, 200])
    workers = _log_uniform(rng, 500 if usual == 1 else 100, min(30_000, MOST_ROWS / 3 / usual))
    return 1 + rng.poisson(usual - 1, workers)


def _site_keys(rng: np.random.Generator) -> dict[str, Any]:
    return {"downlink": bool(rng.random() < 0.35)}


def _fleet_keys(rng: np.random.Generator) -> dict[str, Any]:
    choices: list[tuple[float, dict[str, Any]]] = [
        (0.35, {}),
        (0.15, {"downlink": False}),
        (0.10, {"method": "waves", "bits": 128}),
        (0.13, {"method": "mre-c"}),
        (0.05, {"method": "average"}),
        (0.02, {"method": "one-bit"}),
        (0.12, {"epsilon": 4.0}),
        (0.05, {"epsilon": 8.0, "downlink": False}),
        (0.03, {"epsilon": 8.0, "method": "mre-c"}),
    ]
    return choices[rng.choice(len(choices), p=[share for share, _ in choices])][1]


def _columns(rng: np.random.Generator, sizes: np.ndarray, count: int) -> tuple[pd.DataFrame, np.ndarray]:
    """The workers' ids and covariates, and the covariates' effect."""
    rows = sizes.sum()
    table, eta = pd.DataFrame({"worker": np.repeat(np.arange(len(sizes)), sizes)}), np.zeros(rows)
    shared, strength = rng.normal(size=rows), rng.choice([0.3, 0.7, 1.2]) / count**0.5
    for place in range(count):
        of_worker = np.repeat(rng.normal(size=len(sizes)), sizes)
        normal = (
            rng.normal(size=rows) + rng.choice([0, 1]) * shared + rng.choice([0, 0.7]) * of_worker
        ) / 1.3
        kind = rng.choice(["normal", "skewed", "uniform", "binary", "levels"][: 5 if place else 3])
        if kind == "levels":
            rare = max(rng.choice([0.2, 0.05, 0.01]), 12 / rows)
            codes = rng.choice(3, rows, p=[0.6 * (1 - rare), 0.4 * (1 - rare), rare])
            table[f"x{place}"] = np.array(["a", "b", "c"])[codes]
            eta += rng.normal(0, 0.5, 3)[codes]
            continue
        values = {
            "normal": normal,
            "skewed": np.exp(0.5 * normal),
            "uniform": rng.random(rows),
            "binary": 1.0 * (normal > 0.7),
        }[kind]
        standard = (values - values.mean()) / (values.std() or 1)
        # The effect of a long tail levels off, as it does in real tables.
        eta += strength * rng.choice([-1, 1]) * rng.uniform(0.3, 1.3) * np.clip(standard, -4, 4)
        scale, shift = rng.choice([1, 1, 1e-6, 1e7]), rng.choice([0, 0, 5, 2000])
        table[f"x{place}"] = values if kind == "binary" else (values + shift) * scale
    return table, eta


def _outcome(rng: np.random.Generator, family: str, eta: np.ndarray) -> np.ndarray:
    rarest = np.log(60 / len(eta))  # so that there are some dozens of events
    if family == "logistic":
        return 1.0 * (rng.random(len(eta)) < expit(eta + max(rng.choice([1, 0, -1.5, -4]), rarest)))
    if family == "poisson":
        dispersion = rng.choice([0, 0.5]) * rng.normal(size=len(eta))
        return 1.0 * rng.poisson(np.exp(eta + dispersion + max(rng.choice([-3, 0, 0, 2, 12]), rarest)))
    noise = rng.standard_t(rng.choice([5, 50]), len(eta)) * rng.choice([0.3, 1, 1])
    noise *= 1 + rng.choice([0, 0.5]) * np.abs(eta)
    return np.asarray((eta + noise + rng.choice([0, 100])) * rng.choice([1, 1, 1e-5, 1e8]))
