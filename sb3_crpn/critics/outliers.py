"""Telling a glitch in the rewards from a rare prize or loss: the real ones recur."""

import math
from dataclasses import dataclass, field

import numpy as np

from sb3_crpn.parts import Part

SIGHTINGS = 5  # a size that this many rewards have reached is the task's own, for good
WILD = 100.0  # times that size


@dataclass
class RewardLimit(Part):
    """
    Rewards count in full up to ``WILD`` times the size that is known to be the task's own. The replay keeps the true
    rewards, so once a wild one has recurred, the earlier ones count in full too.

    :param sizes: Of the largest rewards so far, ascending
    :param center: The median of the first rewards. A reward's size is its distance from that, so an offset changes nothing.
    """

    KIND = "reward limit"

    sizes: list[float] = field(default_factory=list)
    center: float | None = None

    @property
    def limit(self) -> float:
        return WILD * min(self.sizes, default=math.inf)

    def after(self, rewards: np.ndarray) -> "RewardLimit":
        center = float(np.median(rewards)) if self.center is None else self.center
        largest = np.sort(np.abs(rewards.astype(float) - center))[-SIGHTINGS:].tolist()
        return RewardLimit(sorted([*self.sizes, *filter(None, largest)])[-SIGHTINGS:], center)

    def has_fallen_from(self, earlier: "RewardLimit") -> bool:
        """Whether a reward that has set a critic's scale is now clipped: it came before any others had said what is usual."""
        return min(earlier.limit, max(earlier.sizes, default=0.0)) > self.limit

    def clip(self, rewards: np.ndarray) -> np.ndarray:
        center = self.center or 0.0
        return rewards.astype(float).clip(center - self.limit, center + self.limit)
