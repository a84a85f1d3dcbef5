"""From noisy derivatives to the cubic model: momentum for the gradient, and shrinkage for the Hessian."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch as th

from sb3_crpn.estimators.base import Estimate
from sb3_crpn.parts import Part, Settings, moving_average, stored_or
from sb3_crpn.solvers.model import CubicModel, Operator
from sb3_crpn.steps.norms import Coordinates

TRUST_DECAY = 0.97
WORTHWHILE_TRUST = 0.3
PROBE_EVERY = 10


@dataclass
class Smoothing(Part):
    """
    :param gradient: The moving average, in the parameters' own coordinates
    :param signal: With ``total``, the moving averages whose ratio is the Hessian's trust. They start from zero, so that
        the first batch counts like any other.
    :param idle: Updates since the trust was last measured
    """

    KIND = "smoothing"

    gradient: th.Tensor | None = None
    signal: float = 0.0
    total: float = 0.0
    idle: int = 0

    @property
    def trust(self) -> float:
        return min(max(self.signal / self.total, 0.0), 1.0) if self.total else 0.0

    def _not_worthwhile(self, settings: Settings) -> bool:
        return (
            settings.costly_products and settings.shrink_hessian and settings.epsilon is None and self.trust < WORTHWHILE_TRUST
        )

    def skipping_hessian(self, settings: Settings) -> Settings:
        """Where products are costly and the trust is low, the Hessian is only measured, and only now and then."""
        if self._not_worthwhile(settings):
            self.idle = (self.idle + 1) % PROBE_EVERY
            return replace(settings, hessian=None) if self.idle else settings
        return settings

    def model(self, estimate: Estimate, coordinates: Coordinates, settings: Settings) -> tuple[CubicModel, float]:
        """The model in ``coordinates``, and the factor by which its Hessian is shrunk."""

        def product(operator: Operator, factor: float, vector: th.Tensor) -> th.Tensor:
            return coordinates.to_gradient(operator(coordinates.to_step(vector))) * factor

        trust = float(estimate.hessian is not None)
        if trust and settings.shrink_hessian and 0 < self.idle < estimate.probe_every:
            trust, self.idle = self.trust, (self.idle + 1) % estimate.probe_every
        elif trust and settings.shrink_hessian:
            self.idle = 1 % estimate.probe_every
            heading = coordinates.to_gradient(stored_or(self.gradient, default=th.randn_like(estimate.gradient)))
            halves = [partial(product, half, 1.0) for half in estimate.halves]
            trust = self._trust(halves, estimate.share, probes=[heading, coordinates.noise(heading)])
            trust *= not self._not_worthwhile(settings)
        self.gradient = moving_average(self.gradient, estimate.gradient, settings.momentum)
        hessian = partial(product, estimate.hessian, trust) if estimate.hessian and trust else th.zeros_like
        return CubicModel(coordinates.to_gradient(self.gradient), hessian), trust

    def _trust(self, halves: Sequence[Operator], share: float, probes: Sequence[th.Tensor]) -> float:
        """
        The factor in [0, 1] that brings the sampled Hessian closest to the true one: signal over signal plus noise.
        The noise of independent halves is uncorrelated, so the inner product of their products measures the signal.

        One probe is where the step will go: the gradient of earlier batches, since this batch's would share noise with
        both halves, and feign signal. The other is random, since at a saddle the gradient says nothing.
        """
        if len(halves) < 2:
            return 0.0
        signal = total = 0.0
        for probe in probes:
            first, second = (half(th.nn.functional.normalize(probe, dim=0, eps=1e-30)).cpu().double() for half in halves)
            signal += float(first @ second) / (share * (1 - share))
            total += float((first + second).square().sum())
        self.signal += (1 - TRUST_DECAY) * (signal - self.signal)
        self.total += (1 - TRUST_DECAY) * (total - self.total)
        return self.trust
