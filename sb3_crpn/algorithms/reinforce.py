"""The paper's first-order baseline."""

import math
from typing import Any, ClassVar, Literal

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_crpn.algorithms.base import PolicyGradient
from sb3_crpn.estimators.derivatives import policy_gradient
from sb3_crpn.estimators.divergence import KLMeter
from sb3_crpn.policies.actor import Actor
from sb3_crpn.rollouts.batch import Batch
from sb3_crpn.solvers.model import NumericalError


class REINFORCE(PolicyGradient):
    """
    Gradient descent on the cost, ``theta -= learning_rate * g``, with Monte Carlo returns and no critic.

    :param learning_rate: The step size (the paper's lambda), or a schedule

    The other arguments are those of :class:`CRPN`.
    """

    PAPER_KWARGS: ClassVar[dict[str, Any]] = dict(
        learning_rate=0.01,
        n_episodes=50,
        gamma=0.99,
        normalize_advantage="episode",
        normalize_observations=False,
        scale_actions=False,
    )

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 0.05,
        n_steps: int | Schedule | None = None,
        *,
        n_episodes: int | Schedule | None = None,
        max_episode_steps: int = 100_000,
        gamma: float = 0.99,
        discount_from_start: bool = False,
        normalize_advantage: bool | Literal["episode"] = True,
        ent_coef: float = 0.0,
        normalize_observations: bool = True,
        scale_actions: bool = True,
        use_sde: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **unknown: Any,
    ):
        super().__init__(locals(), unknown)

    def _update(self, actor: Actor, batch: Batch) -> None:
        learning_rate = self.lr_schedule(self._current_progress_remaining)
        gradient = self._mean_gradient(actor, batch, policy_gradient(actor, batch))
        step = -learning_rate * gradient
        kl = KLMeter(actor, batch)(step)
        if kl == math.inf:
            raise NumericalError("the step would make the policy non-finite")
        actor.move(step)
        self._log_step(gradient, step, kl)
        self.logger.record("train/learning_rate", learning_rate)
