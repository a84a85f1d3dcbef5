"""What the action-value critic is fitted to. Rows are runs of steps, laid end to end, and all functions are pure."""

import numpy as np

from sb3_crpn.rollouts.batch import discounted_sums


def lambda_returns(rewards: np.ndarray, values: np.ndarray, discounts: np.ndarray, corrections: np.ndarray) -> np.ndarray:
    """
    Peng's ``G_t = r_t + discount_t (V_t+1 + c_t+1 (G_t+1 - V_t+1))``. All arrays are (rows,).
    ``c`` is lambda times any off-policy correction, and 0 in a row that is no step. The discount is 0 in a run's last row.
    """
    own = rewards + discounts * np.append((1 - corrections[1:]) * values[1:], 0.0)
    return discounted_sums(own, discounts[:-1] * corrections[1:], np.zeros(len(own), dtype=bool), future=True)
