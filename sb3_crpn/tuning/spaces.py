"""From a draw to the value that Optuna hands to the objective."""

import math
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import BaseTrial


def to_value(distribution: BaseDistribution, draw: float) -> Any:
    """``draw`` is a choice's index, or a position from 0 to 1 along the range."""
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[int(draw)]
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    low, high, step = distribution.low, distribution.high, distribution.step
    margin = (step or 0) / 2  # gives the two end values their full share
    start, end = low - margin, high + margin
    value = (
        math.exp((1 - draw) * math.log(start) + draw * math.log(end)) if distribution.log else (1 - draw) * start + draw * end
    )
    if step:
        value = low + round((value - low) / step) * step
    return min(max(value, low), high)


def suggest_simplex(trial: BaseTrial, name: str, size: int) -> list[float]:
    """
    ``size`` weights that are at least 0 and add up to 1. It works with any sampler, and with ``study.best_trial``.

    They are made by stick breaking from the floats ``{name}_0`` to ``{name}_{size - 2}``, in such a way that
    uniform floats give the uniform distribution on the simplex, Dirichlet(1, ..., 1).
    """
    if size < 1:
        raise ValueError(f"size must be at least 1, not {size}")
    weights, rest = [], 1.0
    for index in range(size - 1):
        kept = (1 - trial.suggest_float(f"{name}_{index}", 0, 1)) ** (1 / (size - 1 - index))
        weights.append(rest * (1 - kept))
        rest *= kept
    return [*weights, rest]
