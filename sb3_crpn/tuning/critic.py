"""The sampler's critic: a Gaussian process over finished trials, which stands in for the objective."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import ndtri
from scipy.stats import rankdata

from sb3_crpn.tuning.spaces import n_choices

try:
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import ConstantKernel, Kernel, Matern, WhiteKernel
    from sklearn.tree import DecisionTreeClassifier
except ImportError as error:
    raise ImportError("CubicSampler's critic needs scikit-learn. Install it, or pass critic=None.") from error

MAX_TRIALS = 256  # beyond this, the best and the latest
MAX_KERNEL_TRIALS = 96
MAX_OWN_SCALES = 48  # more features share one length scale
REFIT_GROWTH = 1.2
KERNEL_EVALUATIONS = 15
OPTIMISM = 0.5  # deviations
NUMBER_SCALE = 2.0
LENGTH = 0.6  # the prior's length scale, over the root of the number of parameters
SPREAD = 0.7  # of its logarithm

#: One trial's parameters, each as a choice's index or a position along its range
Setting = Mapping[str, float]


class Critic:
    """
    A table has a row for each setting, a column for each of ``keys``, and NaN where a setting lacks a parameter.

    :param settings: Of the finished trials, oldest first
    :param costs: Only their ranks are used, so that no value, however wild, sets the scale
    :param whole: Whether each trial ran to its end, and so asked for all of its parameters
    """

    def __init__(self, settings: Sequence[Setting], costs: np.ndarray, whole: np.ndarray):
        kept = _kept(costs, MAX_TRIALS)
        self.keys = sorted(set().union(*(settings[index] for index in kept)))
        table = self._table([settings[index] for index in kept])
        self.best = table[costs[kept].argmin()]
        self._conditions = _conditions(self.keys, table[whole[kept]] if whole[kept].any() else table)
        # The kernel is refitted as the study grows by a fifth, to its first trials, so that a resumed study is the same
        known = int(REFIT_GROWTH ** np.floor(np.log(len(costs)) / np.log(REFIT_GROWTH)))
        early = _kept(costs[:known], MAX_KERNEL_TRIALS)
        inputs = _features(self.keys, self._table([settings[index] for index in early]))
        kernel = _fitted_kernel(inputs.tobytes(), _normal_scores(costs[early]).tobytes(), len(self.keys))
        self._process = GaussianProcessRegressor(kernel, optimizer=None).fit(
            _features(self.keys, table), _normal_scores(costs[kept])
        )
        self._noise = kernel.k2.noise_level

    def _table(self, settings: Sequence[Setting]) -> np.ndarray:
        return np.array([[setting.get(key, np.nan) for key in self.keys] for setting in settings], dtype=float)

    def asked_for(self, table: np.ndarray) -> np.ndarray:
        """A full table, less the parameters that the objective would not ask for, to judge by past trials."""
        table = table.copy()
        for columns, parents, tree in self._conditions:
            present = tree.predict(_features([self.keys[column] for column in parents], table[:, parents]))
            table[np.ix_(~present, columns)] = np.nan
        return table

    def costs(self, table: np.ndarray) -> np.ndarray:
        """What each setting may cost, with some hope where the process is unsure."""
        mean, deviation = self._process.predict(_features(self.keys, table), return_std=True)
        return mean - OPTIMISM * np.sqrt(np.maximum(deviation**2 - self._noise, 0))


def _kept(costs: np.ndarray, count: int) -> np.ndarray:
    priority = np.minimum(rankdata(costs, "ordinal"), np.arange(len(costs), 0, -1))
    return np.sort(priority.argsort(kind="stable")[:count])


def _normal_scores(costs: np.ndarray) -> np.ndarray:
    return ndtri((rankdata(costs) - 0.5) / len(costs))


def _features(keys: Sequence[str], table: np.ndarray) -> np.ndarray:
    """A change of choice is a distance of 1, and so is half of a number's range."""
    parts = []
    for key, column in zip(keys, table.T[:, :, None], strict=True):
        if (size := n_choices(key)) == 0:
            parts.append(NUMBER_SCALE * np.nan_to_num(column - 0.5))
        else:
            parts.append(np.nan_to_num(column - 0.5) if size == 2 else (column == np.arange(size)) / 2**0.5)
    return np.hstack(parts)


def _conditions(keys: Sequence[str], table: np.ndarray) -> list[tuple[list[int], list[int], Any]]:
    """For each group of parameters that come and go together, a tree that predicts when from its possible parents."""
    present, groups = ~np.isnan(table), {}  # type: ignore[var-annotated]
    for column in np.argsort(-present.sum(0), kind="stable").tolist():
        groups.setdefault(present[:, column].tobytes(), []).append(column)
    conditions = []
    for columns in groups.values():
        rows = present[:, columns[0]]
        parents = [column for column in present[rows].all(0).nonzero()[0].tolist() if column not in columns]
        if parents and 0 < rows.sum() < len(rows):
            inputs = _features([keys[column] for column in parents], table[:, parents])
            conditions.append((columns, parents, DecisionTreeClassifier(max_depth=3, random_state=0).fit(inputs, rows)))
    return conditions


@lru_cache(maxsize=8)
def _fitted_kernel(inputs: bytes, targets: bytes, n_parameters: int) -> Kernel:
    """The most probable amplitude, length scales and noise, under a log-normal prior: trials are too few to do without one."""
    y = np.frombuffer(targets)
    x = np.frombuffer(inputs).reshape(len(y), -1)
    lengths = np.full(x.shape[1] if x.shape[1] <= MAX_OWN_SCALES else 1, LENGTH * n_parameters**0.5)
    kernel = ConstantKernel(2.0) * Matern(lengths, nu=2.5) + WhiteKernel(0.03, (1e-4, 2.0))
    prior, spread = kernel.theta, np.array([1.0, *np.full(len(lengths), SPREAD), 2.0])

    def with_prior(objective: Callable[..., Any], start: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, float]:
        def cost(theta: np.ndarray) -> tuple[float, np.ndarray]:
            value, slope = objective(theta)
            return value + np.sum(((theta - prior) / spread) ** 2) / 2, slope + (theta - prior) / spread**2

        result = minimize(cost, start, jac=True, bounds=bounds, options=dict(maxfun=KERNEL_EVALUATIONS, ftol=1e-3))
        return result.x, result.fun

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The optimal value found")  # an exact objective has the least noise that is allowed
        return GaussianProcessRegressor(kernel, optimizer=with_prior).fit(x, y).kernel_
