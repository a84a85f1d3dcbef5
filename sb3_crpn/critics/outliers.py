"""Telling a glitch in the rewards from a rare prize or loss: the real ones recur."""

import math
from dataclasses import dataclass, field

import numpy as np

from sb3_crpn.parts import Part

WILD = 100.0  # times the usual size: the most that one sighting counts for
GROWTH = 3.0  # of that, with each further sighting
N_KEPT = 32


@dataclass
class RewardLimit(Part):
    """
    A reward far beyond all others is clipped, and less so each time that it recurs. The replay keeps the true rewards, so
    the earlier ones then count for more too.

    :param sizes: Of the largest rewards so far, ascending
    :param center: The median of the first rewards. A reward's size is its distance from that, so an offset changes nothing.
    """

    KIND = "reward limit"

    sizes: list[float] = field(default_factory=list)
    center: float | None = None

    @property
    def limit(self) -> float:
        allowed = (size * GROWTH ** max(n_larger - 1, 0) for n_larger, size in enumerate(reversed(self.sizes)))
        return WILD * min(allowed, default=math.inf)

    def after(self, rewards: np.ndarray) -> "RewardLimit":
        center = float(np.median(rewards)) if self.center is None else self.center
        largest = np.sort(np.abs(rewards.astype(float) - center))[-N_KEPT:].tolist()
        return RewardLimit(sorted([*self.sizes, *filter(None, largest)])[-N_KEPT:], center)

    def has_fallen_from(self, earlier: "RewardLimit") -> bool:
        """Whether a reward that has set a critic's scale is now clipped: it came before any others had said what is usual."""
        return min(earlier.limit, max(earlier.sizes, default=0.0)) > self.limit

    def clip(self, rewards: np.ndarray) -> np.ndarray:
        center = self.center or 0.0
        return rewards.astype(float).clip(center - self.limit, center + self.limit)
