"""The level and the unit of the action values, which follow the returns."""

import numpy as np
import torch as th

from sb3_crpn.critics.heads import Errors
from sb3_crpn.critics.q_network import QNetwork
from sb3_crpn.policies.moments import RESOLUTION

LEVEL_RATE = 0.25
GROWTH_RATE, SHRINK_RATE = 0.1, 0.2
MAX_GAIN = 1.1  # of the value head's weights, in one move
FOCUS = 3.0  # the unit is at most this many deviations of the recent returns
MAX_ZOOM = 1e6  # beyond this, the recent returns differ by rounding


def focused(samples: np.ndarray, recent: np.ndarray) -> tuple[float, float]:
    """The mean and deviation of ``samples``, kept near those of the ``recent`` ones. A deviation that is rounding is 0."""
    mean, std = samples.mean(), samples.std()
    if len(recent) > 1:
        reach = max(FOCUS * recent.std(), std / MAX_ZOOM)
        mean, std = np.clip(mean, recent.mean() - reach, recent.mean() + reach), min(std, reach)
    return mean, std * (std > RESOLUTION * abs(mean) / 10)


def level_shift(errors: Errors, reach: th.Tensor, unit: float) -> float:
    """
    A move of all values towards the level at which the mean error is zero (after Naik et al., 2024). Left to the fit, that
    level would creep in over hundreds of rounds, and drown the differences between actions.

    :param reach: (n, 1): how far each return moves with a constant in all values
    """
    response = float((errors.weights * (1 - reach).clamp(min=1e-3) / errors.stretch).sum())
    return -LEVEL_RATE * unit * float(errors.mean) / response


@th.no_grad()
def follow_returns(network: QNetwork, returns: np.ndarray, recent: np.ndarray) -> None:
    """
    Move the values' mean and unit towards those of ``returns``, or of the ``recent`` ones where those are far narrower.
    The value head takes up the change, as in PopArt (van Hasselt et al., 2016), unless that would magnify its errors.
    """
    scale, head = network.values, network.heads.value
    mean, std = focused(returns, recent)
    old_mean, old_std = float(scale.mean), float(scale.std) * bool(scale.count)
    if old_std:
        grown = ((1 - GROWTH_RATE) * old_std**2 + GROWTH_RATE * (std**2 + (mean - old_mean) ** 2)) ** 0.5
        std = grown if grown > old_std else old_std * max(std / old_std, 0.01) ** SHRINK_RATE
        mean = float(np.float32(old_mean + SHRINK_RATE * (mean - old_mean)))
        gain = min(old_std / std, MAX_GAIN)
        head.weight *= gain
        head.bias.copy_(gain * (head.bias + (old_mean - mean) / old_std))
    scale.count += len(returns)
    scale.mean.fill_(mean)
    scale.std.fill_(std)
