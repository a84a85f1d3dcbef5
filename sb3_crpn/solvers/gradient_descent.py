"""Algorithms 3 and 4 of the paper, after Tripuraneni et al. (2018)."""

import math
from dataclasses import dataclass

import torch as th

from sb3_crpn.solvers.cauchy import CauchySolver
from sb3_crpn.solvers.model import CubicModel, CubicSolution, random_direction

POWER_ITERATIONS = 5
PERTURBATION = 0.01  # the paper's unspecified c'


def _smoothness(model: CubicModel) -> float:
    """The paper's unknown ``G_H``, estimated as ``|H|`` by power iteration."""
    if "smoothness" not in model.cache:
        vector = random_direction(len(model.gradient))
        for _ in range(POWER_ITERATIONS):
            vector = model.hessian_product(th.nn.functional.normalize(vector, dim=0, eps=1e-300))
        model.cache["smoothness"] = float(vector.norm())
    return model.cache["smoothness"]


@dataclass(frozen=True)
class GradientDescentSolver:
    """
    The paper's Cubic-Subsolver and Cubic-Finalsolver. Converged means a residual of at most ``epsilon / 2``.

    :param max_iterations: Descent steps of the subsolver. The final solver may take a hundred times as many.
    :param epsilon: The paper's final tolerance
    """

    max_iterations: int = 50
    epsilon: float = 1e-3

    def __post_init__(self) -> None:
        if not (self.max_iterations >= 1 and self.epsilon > 0):
            raise ValueError(f"max_iterations and epsilon must be positive: {self}")

    def solve(self, model: CubicModel, alpha: float) -> CubicSolution:
        """Algorithm 3: the Cauchy point if the gradient is large, or else descent on a perturbed model."""
        smoothness = _smoothness(model)
        if model.gradient.norm() >= smoothness * smoothness / alpha:
            step = CauchySolver().solve(model, alpha).step.cpu().double()
        else:
            step = th.zeros_like(model.gradient)
            noise = PERTURBATION * math.sqrt(self.epsilon * alpha) / smoothness * random_direction(len(step))
            for _ in range(self.max_iterations):
                step = step - (model.value_and_gradient(step, alpha)[1] + noise) / (20 * smoothness)
        product = model.hessian_product(step)
        _, slope = model.value_and_gradient(step, alpha, product)
        return model.solution(step, alpha, bool(slope.norm() <= self.epsilon / 2), product)

    def solve_final(self, model: CubicModel, alpha: float) -> CubicSolution:
        """Algorithm 4: descend until the model's gradient is under ``epsilon / 2``."""
        step, slope = th.zeros_like(model.gradient), model.gradient
        # The cubic term's own curvature bounds the rate where |H| is too small to do so
        smoothness = max(_smoothness(model), math.sqrt(alpha * float(slope.norm())))
        for _ in range(100 * self.max_iterations):
            if slope.norm() <= self.epsilon / 2:
                break
            step = step - slope / (20 * smoothness)
            _, slope = model.value_and_gradient(step, alpha)
        return model.solution(step, alpha, bool(slope.norm() <= self.epsilon / 2))
