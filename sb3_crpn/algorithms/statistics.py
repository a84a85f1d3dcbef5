"""What an update reports, and the one place that logs it."""

import math
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.critics.base import CriticReport
from sb3_crpn.estimators.base import Estimate
from sb3_crpn.policies.shapes import amounts_of
from sb3_crpn.rollouts.batch import Batch
from sb3_crpn.steps.norms import Coordinates
from sb3_crpn.steps.rules import Bounds, Proposal


@dataclass(frozen=True)
class SolveStatistics:
    alpha: float
    alpha_at_floor: int
    kl_limit: float | None
    hessian_trust: float
    min_curvature: float
    predicted_improvement: float
    solver_products: int
    solver_residual: float
    solver_converged: int

    @classmethod
    def of(cls, proposal: Proposal, bounds: Bounds, trust: float) -> "SolveStatistics":
        solution = proposal.solution
        return cls(
            alpha=proposal.alpha,
            alpha_at_floor=int(proposal.alpha <= bounds.floor),
            kl_limit=bounds.limit if bounds.limit < math.inf else None,
            hessian_trust=trust,
            min_curvature=solution.min_curvature,
            predicted_improvement=-solution.model_value,
            solver_products=solution.n_products,
            solver_residual=solution.residual,
            solver_converged=int(solution.converged),
        )


@dataclass(frozen=True)
class Statistics:
    """Each number, here or in a nested report, is logged under ``train/`` and its name. None means that there is none."""

    gradient_norm: float | None = None
    step_norm: float | None = None
    approx_kl: float | None = None
    gamma: float | None = None
    learning_rate: float | None = None
    entropy: float | None = None
    gradient_noise_share: float | None = None
    clipped_action_share: float | None = None
    std: float | None = None
    search_share: float | None = None
    update_skipped: int = 0
    critic: CriticReport | None = None
    solve: SolveStatistics | None = None
    stationary: bool = False


def noise_share(estimate: Estimate, coordinates: Coordinates) -> float | None:
    """How much of the gradient's squared length, in the norm of the step, is sampling error."""
    if estimate.error is None:
        return None
    noise, whole = (float(coordinates.to_gradient(vector).norm()) for vector in (estimate.error, estimate.gradient))
    return min(noise / whole, 1.0) ** 2 if whole else 1.0


def clipped_share(steps: Batch, policy: ActorCriticPolicy) -> float | None:
    """Of the components of Box actions, those that lay outside the bounds."""
    if (space := amounts_of(policy.action_space)) is None or policy.squash_output:
        return None
    actions = steps.actions[:, : space.low.size].cpu().numpy()
    return float(np.mean((actions < space.low.ravel()) | (actions > space.high.ravel())))


def record(logger: Logger, report: Any, section: str = "train") -> None:
    for name, value in ((field.name, getattr(report, field.name)) for field in fields(report)):
        if is_dataclass(value):
            record(logger, value, section)
        elif value is not None and name != "stationary":
            logger.record(f"{section}/{name}", value)
