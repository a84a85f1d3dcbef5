"""Step rules: which solver is used, and with what alpha."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch as th

from sb3_crpn.estimators.base import Accuracy
from sb3_crpn.parts import Part, Settings
from sb3_crpn.solvers import (
    CubicModel,
    CubicSolution,
    CubicSolver,
    GradientDescentSolver,
    LanczosSolver,
    get_solver,
)
from sb3_crpn.solvers.cauchy import FlatSolver
from sb3_crpn.solvers.model import NumericalError
from sb3_crpn.steps.divergence import KLMeter
from sb3_crpn.steps.norms import Coordinates
from sb3_crpn.steps.pace import Pace

MAX_ALPHA_RAISES = 64


class Bounds(NamedTuple):
    """What a step must respect: a floor for alpha, and a KL limit, which is infinite if alpha is fixed."""

    floor: float
    limit: float


@dataclass(frozen=True)
class Proposal:
    """
    :param step: The solution's step, in the parameters' own coordinates
    :param stationary: Whether the model is at an epsilon-second-order stationary point, where that is tested
    """

    solution: CubicSolution
    alpha: float
    step: th.Tensor
    kl: float
    stationary: bool = False


Solve = Callable[[float], CubicSolution]  # one model's solution, for any alpha


@dataclass
class CubicRule(Part):
    """
    Algorithm 1's step, with alpha raised until the step is within the KL limit.

    :param alpha: The last step's
    """

    KIND = "rule"

    alpha: float = 0.0
    pace: Pace = field(default_factory=Pace)

    def bounds(self, gradient: th.Tensor, coordinates: Coordinates, limit: float, spread: float, settings: Settings) -> Bounds:
        """
        :param limit: The schedule's
        :param spread: The advantages'
        """
        floor = settings.alpha
        if limit == math.inf:
            return Bounds(floor, limit)
        if settings.adaptive_kl:
            floor *= self.pace.caution(spread) if settings.normalize_advantage else 1.0
            limit *= self.pace.adapt(gradient, coordinates)
        return Bounds(floor, limit)

    def propose(
        self,
        model: CubicModel,
        coordinates: Coordinates,
        bounds: Bounds,
        meter: KLMeter,
        accuracy: Accuracy,
        settings: Settings,
    ) -> Proposal:
        proposal = self._solve(
            model,
            self._solver(model, accuracy, settings),
            lambda solve: self._search(solve, coordinates, bounds, meter),
            settings,
        )
        if settings.adaptive_kl and settings.target_kl is not None:
            self.pace.remember(proposal.step, float(proposal.solution.step.norm()))
        return proposal

    def _solver(self, model: CubicModel, accuracy: Accuracy, settings: Settings) -> CubicSolver:
        large = settings.solver == "auto" and len(model.gradient) > accuracy.dense_size
        return _lanczos(accuracy, settings) if large else get_solver(settings.solver)

    def _solve(
        self, model: CubicModel, solver: CubicSolver, search: Callable[[Solve], Proposal], settings: Settings
    ) -> Proposal:
        return search(partial(solver.solve, model))

    def _search(self, solve: Solve, coordinates: Coordinates, bounds: Bounds, meter: KLMeter) -> Proposal:
        """The search starts at half the last alpha."""
        fixed = bounds.limit == math.inf
        alpha = bounds.floor if fixed else max(bounds.floor, self.alpha / 2)
        last, shrinkage = None, 1.0
        for _ in range(MAX_ALPHA_RAISES):
            solution = solve(alpha)
            step = coordinates.to_step(solution.step) / shrinkage
            if (kl := meter.after(step)) < bounds.limit:
                self.alpha = alpha if shrinkage == 1 else bounds.floor
                return Proposal(solution, alpha, step, kl)
            if fixed:
                raise NumericalError("the step would make the policy non-finite")
            factor = min(1.1 * (kl / bounds.limit) ** 0.7, 3.0)  # the divergence falls as 1 / alpha to 1 / alpha^2
            if kl < math.inf and last is not None and th.equal(solution.step, last):  # a solver that ignores alpha
                shrinkage *= factor
            else:
                alpha, last = alpha * factor, solution.step
        raise NumericalError(f"no alpha up to {alpha:.3g} gave a finite step within target_kl")


@dataclass
class BudgetedRule(CubicRule):
    """Algorithm 2's: a cheap solve, and an accurate one if that promises too little."""

    def _solver(self, model: CubicModel, accuracy: Accuracy, settings: Settings) -> CubicSolver:
        if settings.solver in ("auto", "lanczos"):
            return _lanczos(accuracy._replace(max_products=settings.max_products), settings)
        if settings.solver == "gradient_descent" and settings.epsilon is not None:
            return GradientDescentSolver(epsilon=settings.epsilon)
        return get_solver(settings.solver)

    def _solve(
        self, model: CubicModel, solver: CubicSolver, search: Callable[[Solve], Proposal], settings: Settings
    ) -> Proposal:
        proposal = super()._solve(model, solver, search, settings)
        if settings.epsilon is None or not _promises_little(proposal, settings.epsilon):
            return proposal
        if isinstance(solver, GradientDescentSolver):
            return replace(search(partial(solver.solve_final, model)), stationary=True)
        # A small budget can miss negative curvature, so the accurate solve must agree
        proposal = search(partial(LanczosSolver().solve, model))
        return replace(proposal, stationary=_promises_little(proposal, settings.epsilon))


def _lanczos(accuracy: Accuracy, settings: Settings) -> CubicSolver:
    """With no Hessian, a network for images is spared the Krylov bases, which would double the memory that it takes."""
    flat = settings.costly_products and settings.hessian is None
    return FlatSolver() if flat else LanczosSolver(accuracy.max_products, accuracy.tolerance)


def _promises_little(proposal: Proposal, epsilon: float) -> bool:
    return proposal.solution.model_value >= -math.sqrt(epsilon**3 / proposal.alpha) / 100
