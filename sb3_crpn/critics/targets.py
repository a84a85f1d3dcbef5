"""What the action-value critic is fitted to. Rows are runs of steps, laid end to end, and all functions are pure."""

import numpy as np

from sb3_crpn.critics.scale import focused
from sb3_crpn.replay.store import Segments
from sb3_crpn.rollouts.batch import discounted_sums

SHORT_GAMMA = 0.95


def lambda_returns(rewards: np.ndarray, values: np.ndarray, discounts: np.ndarray, corrections: np.ndarray) -> np.ndarray:
    """
    Peng's ``G_t = r_t + discount_t (V_t+1 + c_t+1 (G_t+1 - V_t+1))``. All arrays are (rows,).
    ``c`` is lambda times any off-policy correction, and 0 in a row that is no step. The discount is 0 in a run's last row.
    """
    own = rewards + discounts * np.append((1 - corrections[1:]) * values[1:], 0.0)
    return discounted_sums(own, discounts[:-1] * corrections[1:], np.zeros(len(own), dtype=bool), future=True)


def ages(ids: np.ndarray, recent: int, n_rows: int) -> np.ndarray:
    """
    An input of the critic: 0 from the id ``recent`` on, and at most 1 for the replay's oldest step. Values are read at age 0,
    so they follow a task that changes.
    """
    return (recent - ids).clip(min=0) / n_rows


def short_rewards(segments: Segments, recent: np.ndarray, mean_value: float) -> np.ndarray:
    """
    The rewards of the head with a short horizon, in units that make its values of order 1. A termination loses all that a
    state is usually worth, and not just the next few rewards, or that head would take any fall for a little speed.

    :param recent: Whether each row is from where the policy now plays
    """
    mean, std = focused(segments.rewards[segments.is_step], segments.rewards[segments.is_step & recent])
    return (1 - SHORT_GAMMA) * (segments.rewards - mean - mean_value * segments.terminated) / (std or np.inf)
