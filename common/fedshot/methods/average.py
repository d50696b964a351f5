"""AVGM (Zhang, Duchi and Wainwright, 2012): the mean of the workers' own minimisers."""

from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import Struct

from fedshot.arrays import Floats, Ints
from fedshot.inference.uncertainty import group_count, sandwich
from fedshot.methods.local_fits import minimiser_spread
from fedshot.models.objective import Objectives
from fedshot.protocol.bits import Layout
from fedshot.protocol.estimator import Estimate, Estimator, Wave, require_bits, with_settings
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.tally import Tally, fixed_point
from fedshot.results.result import Finding
from fedshot.uplinks import Channel, Quantiser, Sampler
from fedshot.uplinks.quantiser import WIDEST_ENTRY

FRACTION_BITS = 40
WIDEST_SCATTER = 3.0  # variance of the signals, over what workers that are alike would show


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    channel: Channel


class Average(Estimator):
    name = "average"
    private = True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.channel = msgspec.convert(plan.settings, Settings).channel
        if self.channel.entries != plan.frame.d:
            raise ValueError("the channel must have one entry for each coefficient")
        self.layout = Layout(self.channel.sizes)

    @classmethod
    def default_bits(cls, draft: Plan) -> int:
        return 16 * draft.frame.d

    @classmethod
    def design(cls, draft: Plan) -> Plan:
        require_bits(draft, draft.frame.d)
        return with_settings(draft, Settings(cls._channel(draft, draft.bits)))

    @classmethod
    def _channel(cls, draft: Plan, bits: int) -> Channel:
        d = draft.frame.d
        if draft.study.epsilon is not None:
            return Sampler.fitted(np.ones(d), bits, draft.study.epsilon)
        widths = [min(WIDEST_ENTRY, (bits + j) // d) for j in range(d)]
        return Quantiser(widths, [1.0] * d, [1.0], bounded=True)

    def encode(self, objectives: Objectives, public: Noise) -> Ints:
        return self.channel.encode(objectives.own_minimisers(self.plan.frame.penalty), public)

    def tally(self, codes: Ints, public: Noise) -> Tally:
        values = np.column_stack([np.ones(len(codes)), self.channel.decode(codes, public).values])
        groups = public.groups(group_count(values.shape[1]))
        return Tally.of(len(codes), groups, fixed_point(values, FRACTION_BITS))

    def decode(self, waves: Sequence[Wave]) -> Estimate:
        sums = waves[0].tally.sums / 2.0**FRACTION_BITS
        counts, totals = sums[:, :1], sums[:, 1:]
        point = totals.sum(axis=0) / counts.sum()
        identity = np.eye(len(point))
        uncertainty = sandwich(counts * point - totals, counts[..., None] * identity)
        findings = self._bias(point, np.diag(uncertainty.covariance), counts.sum()) if uncertainty else []
        return Estimate(np.clip(point, -1, 1), uncertainty, findings=findings)

    def _bias(self, point: Floats, variances: Floats, workers: float) -> list[Finding]:
        """No signal shows the bias of a mean of minimisers, so the study must rule it out."""
        n, d = self.plan.study.mean_rows, len(point)
        spread = minimiser_spread(self.plan, n)
        if d / n > np.sqrt(variances.min()):
            cause = f"a worker's own fit on {n:.3g} row(s) has a bias that no number of workers averages away"
        elif (np.abs(point) + 2 * spread > 1).any():
            cause = "workers' own fits are cut off at the edge of the search box, which biases their mean"
        elif (workers * variances > WIDEST_SCATTER * (spread**2 + self.channel.variances)).any():
            cause = "the workers differ, so the mean of their own fits is not the pooled fit"
        else:
            return []
        return [Finding("local-bias", f'{cause}; use method "auto"')]
