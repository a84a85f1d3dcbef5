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
