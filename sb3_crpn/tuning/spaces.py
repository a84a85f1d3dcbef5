"""From a draw to the value that Optuna hands to the objective."""

import math
from functools import cache
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import BaseTrial

NUMBER = "number"
FAR = 1e3  # in ranges: no value of an old trial lies further outside


def key_of(name: str, distribution: BaseDistribution) -> str:
    """What a parameter is stored under: one whose number of choices changes is another parameter."""
    return f"{len(distribution.choices) if isinstance(distribution, CategoricalDistribution) else NUMBER}:{name}"


@cache
def n_choices(key: str) -> int:
    """0 for a number."""
    return 0 if (kind := key.partition(":")[0]) == NUMBER else int(kind)


def _ends(distribution: FloatDistribution | IntDistribution) -> tuple[float, float]:
    margin = (distribution.step or 0) / 2  # gives the two end values their full share
    start, end = distribution.low - margin, distribution.high + margin
    return (math.log(start), math.log(end)) if distribution.log else (start, end)


def to_value(distribution: BaseDistribution, draw: float) -> Any:
    """``draw`` is a choice's index, or a position from 0 to 1 along the range."""
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[int(draw)]
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    low, high, step, (start, end) = distribution.low, distribution.high, distribution.step, _ends(distribution)
    value = (1 - draw) * start + draw * end
    value = math.exp(value) if distribution.log else value
    if step:
        value = low + round((value - low) / step) * step
    return min(max(value, low), high)


def to_draw(distribution: BaseDistribution, value: Any) -> float:
    """The inverse of ``to_value``. On a grid it gives the value's own position, the same for all draws of it."""
    if isinstance(distribution, CategoricalDistribution):
        return distribution.to_internal_repr(value)
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    start, end = _ends(distribution)
    value = (math.log(value) if value > 0 else -math.inf) if distribution.log else value
    return min(max((value / 2 - start / 2) / (end / 2 - start / 2), -FAR), FAR)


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
