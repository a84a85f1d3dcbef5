"""One round of the search: from a batch of finished trials to a new distribution."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch as th
from optuna.trial import FrozenTrial, TrialState
from scipy.linalg import block_diag
from scipy.stats import rankdata

from sb3_crpn.solvers import CubicSolver, solve_cubic
from sb3_crpn.tuning.families import Family

DAMPING = 0.01


class Draws(NamedTuple):
    """
    One parameter's values in some of a batch's trials.

    :param theta: What they were drawn with: with parallel workers, that may be some rounds old
    """

    theta: np.ndarray
    rows: np.ndarray
    values: np.ndarray


def costs_of(trials: Sequence[FrozenTrial], sign: float) -> np.ndarray:
    """
    A finite cost for every trial, since leaving out the bad ones would hide the regions where trials go bad.
    A pruned trial has its last reported value, but ranks no better than the median complete one.
    A trial with no finite value ranks below all others, or above them if it is infinitely good.
    A trial that breaks a constraint ranks below the feasible ones, and the lower the more it does.
    """
    costs = np.array([np.nan if trial.value is None else sign * trial.value for trial in trials])
    costs = np.where(np.isinf(costs), costs, costs.clip(-1e150, 1e150))  # so that squares stay finite
    complete = np.array([trial.state == TrialState.COMPLETE for trial in trials])
    if (reference := costs[complete & np.isfinite(costs)]).size:
        costs[~complete] = np.maximum(costs[~complete], np.median(reference))
    finite = costs[np.isfinite(costs)] if np.isfinite(costs).any() else np.zeros(1)
    margin = finite.std() or abs(finite[0]) or 1.0
    worst, best = finite.max() + margin, finite.min() - margin
    costs, violations = np.nan_to_num(costs, nan=worst).clip(best, worst), np.array([_violation(trial) for trial in trials])
    if (infeasible := violations > 0).any():
        costs[infeasible] = finite.max() + margin * rankdata(violations[infeasible]) / (infeasible.sum() + 1)
    return costs


def _violation(trial: FrozenTrial) -> float:
    """Optuna keeps the values of a ``constraints_func`` in a list, and each of ``set_constraint`` under a key of its own."""
    found = (
        value for key, value in trial.system_attrs.items() if key.partition(":")[0] == "constraints" and value is not None
    )
    return sum(float(np.maximum(value, 0).sum()) for value in found)


def standardized(costs: np.ndarray) -> np.ndarray:
    return (costs - costs.mean()) / costs.std() if np.ptp(costs) and costs.std() else np.zeros_like(costs)


def estimate(
    families: Mapping[str, Family], draws: Mapping[str, Sequence[Draws]], costs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """
    ``g = mean(f score)`` and ``B = mean(f (score score^T + hess log p))``, over the families' thetas in a row.
    A parameter that a trial did not draw has no part in that trial's density.
    """
    scores, blocks = [], []
    for name, family in families.items():
        size = len(family.initial())
        scores.append(np.zeros((len(costs), size)))
        blocks.append(np.zeros((size, size)))
        for theta, rows, values in draws[name]:
            scores[-1][rows], curvature = family.derivatives(theta, values, costs[rows])
            blocks[-1] += curvature
    score = np.hstack(scores)
    return costs @ score / len(costs), ((costs * score.T) @ score + block_diag(*blocks)) / len(costs)


def cubic_step(
    gradient: np.ndarray, hessian: np.ndarray, fishers: Sequence[np.ndarray] | None, alpha: float, solver: str | CubicSolver
) -> np.ndarray:
    """The step, with the cubic term in the norm of the block-diagonal Fisher matrix if ``fishers`` are given."""
    whiten = np.eye(len(gradient))
    if fishers is not None:
        whiten = block_diag(*(vectors / np.sqrt(values + DAMPING) for values, vectors in map(np.linalg.eigh, fishers)))
    solution = solve_cubic(th.from_numpy(whiten.T @ gradient), th.from_numpy(whiten.T @ hessian @ whiten), alpha, solver)
    return whiten @ solution.step.numpy()
