"""AVGM (Zhang, Duchi and Wainwright, 2012): the mean of the workers' own minimisers."""

from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import Struct

from fedshot.arrays import Ints
from fedshot.channels import Channel, Quantiser
from fedshot.channels.quantiser import WIDEST_ENTRY
from fedshot.codec import Layout
from fedshot.estimators.base import Estimate, Estimator, Wave, require_bits, with_settings
from fedshot.inference import group_count, sandwich
from fedshot.noise import Noise, Secret
from fedshot.objective import Objectives, Quadratic
from fedshot.plan import Plan
from fedshot.tally import Tally, fixed_point

FRACTION_BITS = 40
LIGHT_PENALTY = 1e-4  # gives a worker with fewer rows than coefficients one minimiser


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    channel: Channel


class Average(Estimator):
    name = "average"

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.channel = msgspec.convert(plan.settings, Settings).channel
        self.layout = Layout(self.channel.sizes)

    @classmethod
    def default_bits(cls, draft: Plan) -> int:
        return 16 * draft.frame.d

    @classmethod
    def design(cls, draft: Plan) -> Plan:
        d = draft.frame.d
        require_bits(draft, d)
        widths = [min(WIDEST_ENTRY, (draft.bits + j) // d) for j in range(d)]
        return with_settings(draft, Settings(Quantiser(widths, [1.0] * d, [1.0], bounded=True)))

    def encode(self, objectives: Objectives, public: Noise, private: Secret) -> Ints:
        d = self.plan.frame.d
        penalty = self.plan.frame.penalty + Quadratic.around(np.zeros(d), LIGHT_PENALTY * np.eye(d))
        points, _ = objectives.minimise(penalty, np.zeros(d))
        return self.channel.encode(np.clip(points, -1, 1), public, private)

    def tally(self, codes: Ints, public: Noise) -> Tally:
        values = np.column_stack([np.ones(len(codes)), self.channel.decode(codes, public).values])
        groups = public.groups(group_count(values.shape[1]))
        return Tally.of(len(codes), groups, fixed_point(values, FRACTION_BITS))

    def decode(self, waves: Sequence[Wave]) -> Estimate:
        sums = waves[0].tally.sums / 2.0**FRACTION_BITS
        counts, totals = sums[:, :1], sums[:, 1:]
        point = totals.sum(axis=0) / counts.sum()
        return Estimate(point, sandwich(counts * point - totals, counts[..., None] * np.eye(len(point))))
