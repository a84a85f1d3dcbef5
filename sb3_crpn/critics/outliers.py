"""Telling a glitch in the rewards from a rare prize or loss: the real ones recur."""

import math
from dataclasses import dataclass, field

import numpy as np

from sb3_crpn.parts import Part

SIGHTINGS = 8  # a size that this many rewards have reached is the task's own, for good
WILD = 100.0  # times that size
DOUBTED = 10.0  # what a wild reward counts for while it is not believed, so that it still stands out
PATIENCE = 4.0  # mean gaps between wild rewards without another, and they are doubted again
MIN_PATIENCE = 8192  # steps


@dataclass
class RewardLimit(Part):
    """
    Rewards count in full, unless they are wild. Then the first is believed up to a thousand times the confirmed size,
    and each further one allows ten times more. The replay keeps the true rewards, so belief also reaches back.

    :param center: The median of the first rewards. A reward's size is its distance from that, so an offset changes nothing.
    :param sizes: Of the largest rewards so far, ascending
    :param times: How many ``steps`` had been seen with each
    """

    KIND = "reward limit"

    sizes: list[float] = field(default_factory=list)
    times: list[int] = field(default_factory=list)
    steps: int = 0
    center: float = 0.0

    @property
    def largest(self) -> float:
        return max(self.sizes, default=0.0)

    @property
    def limit(self) -> float:
        confirmed = self.sizes[0] if self.sizes else math.inf
        if not (wild := [time for size, time in zip(self.sizes, self.times, strict=True) if size > WILD * confirmed]):
            return math.inf
        lapsed = self.steps - max(wild) > max(PATIENCE * max(wild) / len(wild), MIN_PATIENCE)
        believable = WILD * confirmed * (1 if lapsed else 10 ** len(wild))
        return max(DOUBTED * confirmed, *(size for size in self.sizes if size <= believable))

    def after(self, rewards: np.ndarray) -> "RewardLimit":
        center = self.center if self.steps or self.sizes else float(np.median(rewards))
        steps, largest = self.steps + len(rewards), np.sort(np.abs(rewards.astype(float) - center))[-SIGHTINGS:].tolist()
        kept = sorted([*zip(self.sizes, self.times, strict=True), *((size, steps) for size in largest if size)])[-SIGHTINGS:]
        return RewardLimit([size for size, _ in kept], [time for _, time in kept], steps, center)

    def has_fallen_from(self, earlier: "RewardLimit") -> bool:
        """Whether rewards that a critic has learned from are now doubted, and so large that they have set its scale."""
        return min(earlier.limit, earlier.largest) > WILD / DOUBTED * self.limit

    @property
    def bounds(self) -> tuple[float, float]:
        return self.center - self.limit, self.center + self.limit

    def clip(self, rewards: np.ndarray) -> np.ndarray:
        return rewards.astype(float).clip(*self.bounds)
