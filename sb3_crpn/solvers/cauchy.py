"""The minimum along the gradient."""

import math

import torch as th

from sb3_crpn.solvers.model import CubicModel, CubicSolution


class CauchySolver:
    """The Cauchy point, for one product. It counts as converged only where it happens to be stationary."""

    def solve(self, model: CubicModel, alpha: float) -> CubicSolution:
        norm = float(model.gradient.norm())
        if norm == 0:
            return model.solution(th.zeros_like(model.gradient), alpha, True)
        direction = -model.gradient / norm
        if "cauchy" not in model.cache:
            model.cache["cauchy"] = model.hessian_product(direction)
        product = model.cache["cauchy"]
        curvature = float(direction @ product)
        root = math.hypot(curvature, math.sqrt(2 * alpha * norm))
        # Two forms of the same root, each free of cancellation on its side
        length = 2 * norm / (root + curvature) if curvature > 0 else (root - curvature) / alpha
        _, slope = model.value_and_gradient(length * direction, alpha, length * product)
        return model.solution(length * direction, alpha, bool(slope.norm() <= model.precision * norm), length * product)


class FlatSolver:
    """The minimum in closed form, for a model whose Hessian is known to be zero. It makes one copy of the gradient."""

    def solve(self, model: CubicModel, alpha: float) -> CubicSolution:
        norm = float(model.gradient.norm())
        length = math.sqrt(2 * norm / alpha)
        step = model.gradient.to(model._like) * (-length / norm if norm else 0.0)
        return CubicSolution(step, -2 / 3 * norm * length, residual=0.0, n_products=0, converged=True, min_curvature=0.0)
