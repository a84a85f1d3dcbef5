"""The randomness of acting."""

import math
from typing import Any, NamedTuple

import numpy as np

OVER_ANY_LOGIT = 1e3
SPELL = 256  # steps of an episode
FREE = 0.5  # of the spells, those without holds, in which the policy can follow up what has been found


class Holding(NamedTuple):
    """
    Now and then a large draw is held, for a number of steps that is uniform in its logarithm (after Dabney et al., 2021).

    :param share: About the share of a spell's steps that are played so, unless the spell is free
    :param size: A held draw's deviation for each amount, if it is not to be the policy's. A held choice is any legal one.
    """

    share: float = 0.0
    max_steps: int = 1
    size: np.ndarray | None = None

    @property
    def chance(self) -> float:
        """That a hold starts at a step."""
        return self.share / (1 - self.share) * math.log(self.max_steps) / self.max_steps


class Noise:
    """
    It does not come from a global generator, which an environment may seed again and again.

    :param row_by_row: Round each environment's actions as if it were alone, however many there are
    """

    def __init__(self, rng: Any, row_by_row: bool = False):
        self.rng, self.holding, self.row_by_row = rng, Holding(), row_by_row
        #: For each kind of noise: its held draws, and for how many more steps each environment holds its own
        self._held: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._may_hold = np.ones(1, dtype=bool)

    def forget(self, ages: np.ndarray) -> None:
        """Called before each step, with the number of steps so far in each environment's episode."""
        fresh = self.rng.random((len(ages), 1))[:, 0] > FREE if self.holding.share else np.ones(len(ages), dtype=bool)
        self._may_hold = np.where(ages % SPELL == 0, fresh, np.resize(self._may_hold, len(ages)))
        self._held = {kind: (draws, left * (ages[:, None] > 0)) for kind, (draws, left) in self._held.items()}

    def _hold(self, kind: str, fresh: np.ndarray, gain: Any) -> np.ndarray:
        draws, left = self._held.pop(kind, (fresh, 0))
        if not self.holding.share:
            return fresh
        lot, power = np.hsplit(self.rng.random((len(fresh), 2)), 2)
        starts = (left < 1) & (lot < self.holding.chance) & self._may_hold[:, None]
        draws, left = np.where(starts, gain * fresh, draws), np.where(starts, self.holding.max_steps**power, left)
        self._held[kind] = draws, left - 1
        return np.where(left < 1, fresh, draws)

    def normal(self, shape: tuple[int, ...], std: np.ndarray) -> np.ndarray:
        """In units of ``std``."""
        gain = 1 if self.holding.size is None else self.holding.size / std
        return self._hold("normal", self.rng.standard_normal(shape, np.float32), gain)

    def gumbel(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._hold("gumbel", self.rng.gumbel(size=shape), OVER_ANY_LOGIT)

    def seed(self) -> int:
        return int(self.rng.integers(2**63))
