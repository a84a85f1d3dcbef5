"""The randomness of acting."""

from typing import Any

import numpy as np


class Noise:
    """
    It does not come from a global generator, which an environment may seed again and again.
    A draw is held for k steps or more with a chance of 1 / k, and never into another episode. So each step's noise is
    standard, yet some lasts long enough to lead somewhere (as in Dabney et al., 2021).

    :param max_hold: The most steps for which a draw is held
    :param row_by_row: Round each environment's actions as if it were alone, however many there are
    """

    def __init__(self, rng: Any, max_hold: int = 1, row_by_row: bool = False):
        self.rng, self.max_hold, self.row_by_row = rng, max_hold, row_by_row
        self._draws: Any = None
        self._held: Any = 0

    def forget(self, starts: np.ndarray) -> None:
        """Called before each step, with whether each environment begins an episode."""
        self._held = self._held * ~starts[:, None]

    def _hold(self, fresh: np.ndarray) -> np.ndarray:
        if self.max_hold == 1:
            self._draws, self._held = None, 0
            return fresh
        kept = self.rng.random((len(fresh), 1)) * (self._held + 1) < self._held % self.max_hold
        self._draws, self._held = fresh if self._draws is None else np.where(kept, self._draws, fresh), self._held * kept + 1
        return self._draws

    def normal(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._hold(self.rng.standard_normal(shape, np.float32))

    def gumbel(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._hold(self.rng.gumbel(size=shape))

    def seed(self) -> int:
        return int(self.rng.integers(2**63))
