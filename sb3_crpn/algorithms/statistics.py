"""What an update reports, and the one place that logs it."""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from stable_baselines3.common.logger import Logger

from sb3_crpn.critics.base import CriticFit
from sb3_crpn.steps.rules import Proposal


@dataclass(frozen=True)
class SolveStatistics:
    alpha: float
    hessian_trust: float
    min_curvature: float
    predicted_improvement: float
    solver_products: int
    solver_residual: float
    solver_converged: int

    @classmethod
    def of(cls, proposal: Proposal, trust: float) -> "SolveStatistics":
        solution = proposal.solution
        return cls(
            alpha=proposal.alpha,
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
    learning_rate: float | None = None
    std: float | None = None
    update_skipped: int = 0
    critic: CriticFit | None = None
    solve: SolveStatistics | None = None
    stationary: bool = False


def record(logger: Logger, report: Any) -> None:
    for name, value in ((field.name, getattr(report, field.name)) for field in fields(report)):
        if is_dataclass(value):
            record(logger, value)
        elif value is not None and name != "stationary":
            logger.record(f"train/{name}", value)
