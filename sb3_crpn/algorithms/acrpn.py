"""Algorithm 2 of the paper."""

from typing import Any, ClassVar

from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_crpn.algorithms.crpn import CRPN
from sb3_crpn.steps.rules import BudgetedRule, CubicRule


class ACRPN(CRPN):
    """
    Approximate CRPN: it solves each cubic model on a small budget, and can stop at a second-order stationary point.

    :param max_products: Hessian-vector products per solve, for the solvers "auto" and "lanczos"
    :param epsilon: If set, ``learn`` ends once a step promises less than ``sqrt(epsilon^3 / alpha) / 100``. That last model
        is then solved accurately, and ``converged`` becomes true.

    The other arguments are those of :class:`CRPN`.
    """

    PAPER_KWARGS: ClassVar[dict[str, Any]] = CRPN.PAPER_KWARGS | dict(n_episodes=100, alpha=1e4, solver="gradient_descent")

    _RULE: ClassVar[type[CubicRule]] = BudgetedRule

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        *args: Any,
        max_products: int = 3,
        epsilon: float | None = None,
        **kwargs: Any,
    ):
        self.max_products = max_products
        self.epsilon = epsilon
        super().__init__(policy, env, *args, **kwargs)

    @property
    def converged(self) -> bool:
        """Whether the last call to ``learn`` stopped at an epsilon-second-order stationary point of the sampled model."""
        return self._converged

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.epsilon is not None and self.hessian is None:
            raise ValueError(
                "epsilon tests for a second-order stationary point, which hessian=None cannot see. Drop one of them."
            )
