"""Algorithm 2 of the paper."""

import math
from functools import partial
from typing import Any, ClassVar

from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_crpn.algorithms import settings
from sb3_crpn.algorithms.crpn import CRPN, Proposal, Search
from sb3_crpn.solvers import CubicModel, CubicSolver, GradientDescentSolver, LanczosSolver, get_solver


class ACRPN(CRPN):
    """
    Approximate CRPN: it solves each cubic model on a small budget, and can stop at a second-order stationary point.

    :param max_products: Hessian-vector products per solve, for the solvers "auto" and "lanczos"
    :param epsilon: If set, ``learn`` ends once a step promises less than ``sqrt(epsilon^3 / alpha) / 100``. That last model
        is then solved accurately, and ``converged`` becomes true.

    The other arguments are those of :class:`CRPN`.
    """

    PAPER_KWARGS: ClassVar[dict[str, Any]] = CRPN.PAPER_KWARGS | dict(n_episodes=100, alpha=1e4, solver="gradient_descent")

    max_products: int
    epsilon: float | None

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        *args: Any,
        max_products: int = 3,
        epsilon: float | None = None,
        **kwargs: Any,
    ):
        vars(self).update(settings.parse(dict(max_products=max_products, epsilon=epsilon)))
        super().__init__(policy, env, *args, **kwargs)

    @property
    def converged(self) -> bool:
        """Whether the last call to ``learn`` stopped at an epsilon-second-order stationary point of the sampled model."""
        return self._finished

    def _check_combination(self) -> None:
        super()._check_combination()
        if self.epsilon is not None and self.hessian is None:
            raise ValueError(
                "epsilon tests for a second-order stationary point, which hessian=None cannot see. Drop one of them."
            )

    def _solver_for(self, model: CubicModel) -> CubicSolver:
        if self.solver in ("auto", "lanczos"):
            return LanczosSolver(self.max_products, tolerance=1e-2)
        if self.solver == "gradient_descent" and self.epsilon is not None:
            return GradientDescentSolver(epsilon=self.epsilon)
        return get_solver(self.solver)

    def _propose(self, model: CubicModel, search: Search) -> Proposal:
        proposal = super()._propose(model, search)
        if self.epsilon is None or not self._promises_little(proposal):
            return proposal
        solver = self._solver_for(model)
        if isinstance(solver, GradientDescentSolver):
            proposal = search(partial(solver.solve_final, model))
            self._finished = True
        else:  # a small budget can miss negative curvature, so the accurate solve must agree
            proposal = search(partial(LanczosSolver().solve, model))
            self._finished = self._promises_little(proposal)
        return proposal

    def _promises_little(self, proposal: Proposal) -> bool:
        assert self.epsilon is not None
        return proposal.solution.model_value >= -math.sqrt(self.epsilon**3 / proposal.alpha) / 100
