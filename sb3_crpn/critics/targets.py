"""What the action-value critic is fitted to. Rows are runs of steps, laid end to end, and all functions are pure."""

import numpy as np
import torch as th

from sb3_crpn.rollouts.batch import discounted_sums

SAMPLED_CHANGES = 1024
MIN_CHANGE = 0.02


def lambda_returns(rewards: np.ndarray, values: np.ndarray, discounts: np.ndarray, corrections: np.ndarray) -> np.ndarray:
    """
    Peng's ``G_t = r_t + discount_t (V_t+1 + c_t+1 (G_t+1 - V_t+1))``. All arrays are (rows,).
    ``c`` is lambda times any off-policy correction, and 0 in a row that is no step. The discount is 0 in a run's last row.
    """
    own = rewards + discounts * np.append((1 - corrections[1:]) * values[1:], 0.0)
    return discounted_sums(own, discounts[:-1] * corrections[1:], np.zeros(len(own), dtype=bool), future=True)


def value_range(known: tuple[float, float], rewards: np.ndarray, terminated: np.ndarray, gamma: float) -> tuple[float, float]:
    """``known``, widened for some steps. No value lies beyond a last reward, or beyond another that is paid for ever."""
    limits = np.where(terminated, rewards, rewards / max(1 - gamma, 1e-6))
    return min(known[0], float(limits.min())), max(known[1], float(limits.max()))


def changes(features: th.Tensor, goes_on: th.Tensor, directions: th.Tensor) -> th.Tensor:
    """
    How the features change in each step, along some directions, in units of order 1: (rows, directions).

    :param goes_on: (rows, 1): 1 where the next row holds the next observation
    """
    # The scales are from a sample, so that wide observations are read only once
    stride = len(features) // SAMPLED_CHANGES + 1
    differences = goes_on[:-1:stride] * (features[1::stride] - features[:-1:stride])
    scales = (differences.square().sum(0) / max(len(differences), 1)).sqrt()
    projected = features @ (directions / scales.clamp(min=MIN_CHANGE)[:, None])
    return ((projected.roll(-1, 0) - projected) * goes_on).clamp_(-5, 5)
