"""Smaller steps when the gradient is mostly noise."""

import math
from dataclasses import dataclass

import torch as th

from sb3_crpn.parts import Part, stored_or
from sb3_crpn.steps.norms import Coordinates

GAIN = 0.5
WANTED_COSINE = 0.04  # above zero, since a step that is best for the next update alone leaves too much noise behind
SLOWEST = 0.1
PEAK_DECAY = 0.99
MAX_CAUTION = 30.0


@dataclass
class Pace(Part):
    """
    :param share: The share of ``target_kl`` to use
    :param direction: Where about the last full step's worth of steps went, of length about 1 in the norm of the cubic term
    :param peak_spread: The advantages' largest spread, fading
    """

    KIND = "pace"

    share: float = 1.0
    direction: th.Tensor | None = None
    peak_spread: float = 0.0

    def adapt(self, gradient: th.Tensor, coordinates: Coordinates) -> float:
        """
        The share rises while a fresh gradient still points along the last steps,
        and falls once the two are unrelated: steps of that size then mostly add noise.
        """
        last = stored_or(self.direction, default=th.zeros_like(gradient))
        if last.any() and (length := float(coordinates.to_gradient(gradient).norm())):
            cosine = min(max(-float(gradient @ last) / length, -1.0), 1.0)
            self.share = min(max(self.share * math.exp(GAIN * (cosine - WANTED_COSINE)), SLOWEST), 1.0)
        return self.share

    def remember(self, step: th.Tensor, length: float) -> None:
        """Small steps are judged together. A weak but lasting signal shows only in their sum, and lets the share recover."""
        kept = 1 - self.share
        self.direction = (
            kept * stored_or(self.direction, default=th.zeros_like(step)) + (1 - kept**2) ** 0.5 / (length or 1.0) * step
        )

    def caution(self, spread: float) -> float:
        """
        A factor for alpha's floor: how far the advantages' ``spread`` has fallen below half its recent peak. Once a task
        is solved they are only the critic's errors, which standardizing would blow up into full-size steps.
        """
        self.peak_spread = max(spread, PEAK_DECAY * self.peak_spread)
        return min(max(self.peak_spread / (2 * spread), 1.0), MAX_CAUTION) if spread else 1.0
