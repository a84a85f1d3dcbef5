"""From segments of the replay to the action-value critic's targets."""

import numpy as np

#: A row is a step that the next row follows, the last step of an episode, or only the observation after a cut-off step
STEP, TERMINAL, CUT_OFF = range(3)


def lambda_returns(rewards: np.ndarray, values: np.ndarray, kinds: np.ndarray, gamma: float, traces: np.ndarray) -> np.ndarray:
    """
    Peng's ``G_t = r_t + gamma (V_t+1 + trace_t+1 (G_t+1 - V_t+1))``. All arrays are (segments, steps + 1), and the
    result is (segments, steps).
    """
    discounts, returns = gamma * (kinds == STEP), values.copy()
    for t in reversed(range(rewards.shape[1] - 1)):
        following = values[:, t + 1] + traces[:, t + 1] * (returns[:, t + 1] - values[:, t + 1])
        returns[:, t] = np.where(kinds[:, t] == CUT_OFF, values[:, t], rewards[:, t] + discounts[:, t] * following)
    return returns[:, :-1]


def common_level(rewards: np.ndarray, gamma: float) -> float:
    """What the mean reward is worth for ever (Naik et al., 2024), as far as it stands out by over two deviations."""
    mean, deviation = float(rewards.mean()), float(rewards.std())
    offset = mean - 4 * deviation**2 / mean if abs(mean) > 2 * deviation else 0.0
    return offset / max(1 - gamma, 1 / len(rewards))
