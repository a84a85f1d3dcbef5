"""The distributions that hyperparameters are drawn from, with the derivatives of their log-densities."""

from dataclasses import dataclass

import numpy as np
from scipy.special import digamma, polygamma

LOGIT_RANGE = 4.0  # no choice becomes more than e^4 times rarer than the favourite, so the search keeps exploring
CONCENTRATIONS = (0.3, 1e4)


@dataclass(frozen=True)
class Softmax:
    """A choice among ``size``; theta holds the logits."""

    size: int

    def initial(self) -> np.ndarray:
        return np.ones(self.size)

    def _probabilities(self, theta: np.ndarray) -> np.ndarray:
        weights = np.exp(theta - theta.max())
        return weights / weights.sum()

    def draws(self, theta: np.ndarray, rng: np.random.Generator, count: int) -> np.ndarray:
        return (theta + rng.gumbel(size=(count, self.size))).argmax(1)

    def fisher(self, theta: np.ndarray) -> np.ndarray:
        p = self._probabilities(theta)
        return np.diag(p) - np.outer(p, p)

    def derivatives(self, theta: np.ndarray, draws: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient of ``log p`` at each draw, and the weighted sum of its Hessians."""
        return (np.arange(self.size) == draws[:, None]) - self._probabilities(theta), -weights.sum() * self.fisher(theta)

    def moved(self, theta: np.ndarray, step: np.ndarray) -> np.ndarray:
        return np.maximum(theta + step - (theta + step).max(), -LOGIT_RANGE)


@dataclass(frozen=True)
class Beta:
    """
    A position from 0 to 1; theta holds the two concentrations.

    :param logarithmic: Differentiate and step in their logarithms, where a step means the same at any concentration
    """

    logarithmic: bool

    def initial(self) -> np.ndarray:
        return np.ones(2)

    def _jacobian(self, theta: np.ndarray) -> np.ndarray:
        return theta if self.logarithmic else np.ones(2)

    def draws(self, theta: np.ndarray, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.beta(theta[0], theta[1], count).clip(1e-9, 1 - 1e-9)

    def fisher(self, theta: np.ndarray) -> np.ndarray:
        *own, shared = polygamma(1, [*theta, theta.sum()])
        return (np.diag(own) - shared) * np.outer(self._jacobian(theta), self._jacobian(theta))

    def derivatives(self, theta: np.ndarray, draws: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient of ``log p`` at each draw, and the weighted sum of its Hessians."""
        scores = (np.log(np.column_stack([draws, 1 - draws])) - digamma(theta) + digamma(theta.sum())) * self._jacobian(theta)
        return scores, self.logarithmic * np.diag(weights @ scores) - weights.sum() * self.fisher(theta)

    def moved(self, theta: np.ndarray, step: np.ndarray) -> np.ndarray:
        return bounded(theta * np.exp(step.clip(-20, 20)) if self.logarithmic else theta + step)


def bounded(concentrations: np.ndarray) -> np.ndarray:
    """Too high ones are lowered together, which leaves the mean where it is."""
    return np.clip(concentrations / max(concentrations.max() / CONCENTRATIONS[1], 1), *CONCENTRATIONS)


Family = Softmax | Beta
