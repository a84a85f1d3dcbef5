"""The randomness of acting."""

from typing import Any, NamedTuple

import numpy as np


class Holding(NamedTuple):
    """A draw of the noise is held for k steps or more with a chance of ``chance / k``, from k = 2 up to ``max_steps``."""

    chance: float = 0.0
    max_steps: int = 1


class Noise:
    """
    It does not come from a global generator, which an environment may seed again and again.
    A draw may be held, but never into another episode. So each step's noise is standard, yet some lasts long enough to
    lead somewhere (as in Dabney et al., 2021).

    :param row_by_row: Round each environment's actions as if it were alone, however many there are
    """

    def __init__(self, rng: Any, row_by_row: bool = False):
        self.rng, self.holding, self.row_by_row = rng, Holding(), row_by_row
        self._draws: Any = np.float32(0)
        #: For how many steps each environment has played its draw
        self._played: Any = 0

    def forget(self, ages: np.ndarray) -> None:
        """Called before each step, with the number of steps so far in each environment's episode."""
        if self.holding.chance:
            self._played = np.minimum(self._played, ages[:, None])

    def _hold(self, fresh: np.ndarray, share: Any = 1.0) -> np.ndarray:
        chance, max_steps = self.holding
        if not chance:
            self._played = 0
            return fresh
        played = self._played
        chances = np.where(played == 1, chance, played < max_steps) * played / (played + 1)
        kept = self.rng.random((len(fresh), 1)) < share * chances
        self._draws, self._played = np.where(kept, self._draws, fresh), played * kept + 1
        return self._draws

    def normal(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._hold(self.rng.standard_normal(shape, np.float32))

    def gumbel(self, log_probs: np.ndarray, n_choices: int) -> np.ndarray:
        """
        For (environments, logits), where the illegal have minus infinity. An action that the policy finds rare is costly,
        and is not to be repeated, so a draw is held only as far as the rarest is as likely as in uniform play.
        """
        legal = log_probs > -np.inf
        rarest = np.exp(np.minimum.reduce(log_probs, axis=1, where=legal, initial=0, keepdims=True))
        return self._hold(self.rng.gumbel(size=log_probs.shape), rarest * legal.sum(1, keepdims=True) / n_choices)

    def seed(self) -> int:
        return int(self.rng.integers(2**63))
