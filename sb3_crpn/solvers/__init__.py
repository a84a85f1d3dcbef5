"""Solvers of ``min g.s + s.Hs/2 + alpha |s|^3/6``. They know nothing of reinforcement learning."""

import math

import torch as th

from sb3_crpn.solvers.cauchy import CauchySolver
from sb3_crpn.solvers.dense import DenseSolver
from sb3_crpn.solvers.gradient_descent import GradientDescentSolver
from sb3_crpn.solvers.lanczos import LanczosSolver
from sb3_crpn.solvers.model import CubicModel, CubicSolution, CubicSolver, Operator
from sb3_crpn.solvers.newton_cg import NewtonCGSolver

__all__ = ["CubicModel", "CubicSolution", "CubicSolver", "GradientDescentSolver", "LanczosSolver", "solve_cubic"]

AUTO_DENSE_SIZE = 64  # up to here, a product for each parameter is no dearer than a hard Lanczos solve


class _AutoSolver:
    def solve(self, model: CubicModel, alpha: float) -> CubicSolution:
        dense = model.matrix is not None or len(model.gradient) <= AUTO_DENSE_SIZE
        return (DenseSolver() if dense else LanczosSolver()).solve(model, alpha)


_SOLVERS: dict[str, CubicSolver] = {
    "auto": _AutoSolver(),
    "dense": DenseSolver(),
    "lanczos": LanczosSolver(),
    "newton_cg": NewtonCGSolver(),
    "gradient_descent": GradientDescentSolver(),
    "cauchy": CauchySolver(),
}


def get_solver(solver: str | CubicSolver) -> CubicSolver:
    if isinstance(solver, str) and solver in _SOLVERS:
        return _SOLVERS[solver]
    if isinstance(solver, CubicSolver) and not isinstance(solver, type):
        return solver
    raise ValueError(
        f"solver must be one of {list(_SOLVERS)}, or an instance with a solve(model, alpha) method, not {solver!r}"
    )


def solve_cubic(
    gradient: th.Tensor, hessian: th.Tensor | Operator, alpha: float, solver: str | CubicSolver = "auto"
) -> CubicSolution:
    """
    Minimize ``g.s + s.Hs/2 + alpha |s|^3/6``.

    :param gradient: ``g``, shape (n,)
    :param hessian: ``H``: an (n, n) tensor, or a function ``v -> Hv``
    :param alpha: The weight of the cubic term, positive
    :param solver: ``auto``, ``dense``, ``lanczos``, ``newton_cg``, ``gradient_descent``, ``cauchy``, or a solver object
    """
    if not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be positive and finite, not {alpha!r}")
    return get_solver(solver).solve(CubicModel(gradient, hessian), float(alpha))
