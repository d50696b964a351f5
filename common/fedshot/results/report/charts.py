"""Where to draw things. Positions run from 0 to 1, and the templates turn them into SVG."""

from dataclasses import dataclass

import numpy as np

from fedshot.results.result import Result

NEAR = 2.0  # zero is drawn if it is within this many widths of an interval
MOST_PANELS = 24


@dataclass(frozen=True)
class Scale:
    low: float
    high: float

    @classmethod
    def over(cls, *values: float) -> "Scale":
        margin = (max(values) - min(values)) * 0.08 or abs(values[0]) * 0.08 or 1.0
        return cls(min(values) - margin, max(values) + margin)

    def __call__(self, value: float) -> float:
        return round((value - self.low) / (self.high - self.low or 1.0), 4)


def interval_scale(result: Result, name: str) -> Scale:
    """Coefficients have different units, so each has a scale of its own."""
    low, high = (result.interval or {})[name]
    margin = NEAR * (high - low)
    zero = [0.0] if low - margin <= 0 <= high + margin else []
    return Scale.over(low, high, *zero, *([result.pooled[name]] if result.pooled else []))


@dataclass(frozen=True)
class Path:
    """One coefficient: the centre of each wave, and then the estimate."""

    name: str
    scale: Scale
    points: list[tuple[float, float]]
    first: float


def wave_paths(result: Result) -> list[Path]:
    paths = []
    for name in list(result.estimate)[:MOST_PANELS]:
        values = [*(wave["centre"][name] for wave in result.details["waves"]), result.estimate[name]]
        scale = Scale.over(*values, *(result.interval[name] if result.interval else ()))
        points = [(step / (len(values) - 1), scale(value)) for step, value in enumerate(values)]
        paths.append(Path(name, scale, points, values[0]))
    return paths


@dataclass(frozen=True)
class Field:
    """Arrows down the reconstructed gradient, in the first two standardised coordinates."""

    arrows: list[list[float]]  # x, y, and the step in each
    answer: list[float] | None


def gradient_field(result: Result) -> Field | None:
    field = result.details.get("field")
    if not field or len(field["box_points"]) < 2:
        return None
    nodes, gradients = np.array(field["box_points"]), np.array(field["box_gradients"])
    # The table's units are an affine map of the standardised ones; the nodes, given in both, determine it.
    coefficients = np.array(field["points"])
    middle, size = coefficients.mean(axis=0), np.ptp(coefficients, axis=0) + 1e-300
    to_nodes, _, rank, _ = np.linalg.lstsq((coefficients - middle) / size, nodes - nodes.mean(axis=0))
    answer = (list(result.estimate.values()) - middle) / size @ to_nodes + nodes.mean(axis=0)

    # With more than two coefficients, nodes that fall on one spot are averaged.
    spots, spot = np.unique(_plane(nodes), axis=0, return_inverse=True)
    steps = np.zeros_like(spots)
    np.add.at(steps, spot, -_plane(gradients) / np.bincount(spot)[spot, None])
    per_side = max(len(np.unique(axis)) for axis in spots.T)
    centre = (spots.min(axis=0) + spots.max(axis=0)) / 2
    width = np.ptp(spots, axis=0).max() * (per_side + 1) / max(per_side - 1, 1) or 1.0
    steps *= 0.9 / (per_side + 1) / (np.linalg.norm(steps, axis=1).max() or 1.0)
    marked = (_plane(answer[None])[0] - centre) / width + 0.5
    in_view = rank == nodes.shape[1] and ((marked >= 0) & (marked <= 1)).all()
    arrows = np.hstack([(spots - centre) / width + 0.5, steps])
    return Field(arrows.round(4).tolist(), marked.round(4).tolist() if in_view else None)


def _plane(points: np.ndarray) -> np.ndarray:
    return np.pad(points, [(0, 0), (0, 1)])[:, :2]
