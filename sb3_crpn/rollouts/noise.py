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
        #: For each kind of noise: its draws, and for how many steps each environment has played its own
        self._held: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def forget(self, ages: np.ndarray) -> None:
        """Called before each step, with the number of steps so far in each environment's episode."""
        self._held = {kind: (draws, np.minimum(played, ages[:, None])) for kind, (draws, played) in self._held.items()}

    def _hold(self, kind: str, fresh: np.ndarray) -> np.ndarray:
        (chance, max_steps), (draws, played) = self.holding, self._held.pop(kind, (fresh, 0))
        if not chance:
            return fresh
        chances = np.where(played == 1, chance, played < max_steps) * played / (played + 1)
        kept = self.rng.random((len(fresh), 1)) < chances
        self._held[kind] = np.where(kept, draws, fresh), played * kept + 1
        return self._held[kind][0]

    def normal(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._hold("normal", self.rng.standard_normal(shape, np.float32))

    def gumbel(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._hold("gumbel", self.rng.gumbel(size=shape))

    def seed(self) -> int:
        return int(self.rng.integers(2**63))
