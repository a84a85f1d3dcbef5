"""Keeping one wild reward from setting a critic's scale."""

import math
from dataclasses import dataclass

import numpy as np

from sb3_crpn.parts import Part

HEADROOM = 100.0


@dataclass
class RewardCeiling(Part):
    """
    A reward counts for at most a hundred times the largest size that has been confirmed, by two rollouts or by more
    than a hundredth of one. So a rare prize stands out the first time and counts in full the second, and a glitch never does.
    """

    largest: float = 0.0
    confirmed: float = 0.0

    @property
    def limit(self) -> float:
        return HEADROOM * self.confirmed or math.inf

    def after(self, rewards: np.ndarray) -> "RewardCeiling":
        sizes = np.sort(np.abs(rewards), axis=None)
        largest, usual = float(sizes[-1]), float(sizes[max(len(sizes) - 1 - math.ceil(len(sizes) / 100), 0)])
        return RewardCeiling(max(largest, self.largest), max(self.confirmed, usual, min(largest, self.largest)))

    def clip(self, rewards: np.ndarray) -> np.ndarray:
        return rewards.astype(float).clip(-self.limit, self.limit)
