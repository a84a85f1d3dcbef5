"""The paper's first-order baseline."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_crpn.algorithms.base import PolicyGradient
from sb3_crpn.algorithms.statistics import Statistics, noise_share
from sb3_crpn.critics.base import Data
from sb3_crpn.estimators import score
from sb3_crpn.parts import Recipe, Settings
from sb3_crpn.policies.actor import Actor
from sb3_crpn.solvers.model import NumericalError
from sb3_crpn.steps.norms import Coordinates
from sb3_crpn.steps.units import Move

GAMMA = 0.99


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
        max_rollout_bytes: int = 2**32,
        act_in_workers: bool = False,
        gamma: float = GAMMA,
        discount_from_start: bool = False,
        normalize_advantage: bool | Literal["episode"] = True,
        ent_coef: float | Schedule = 0.0,
        normalize_observations: bool = True,
        scale_actions: bool = True,
        noise: float | Schedule | Literal["auto"] = "auto",
        memory: bool | Sequence[float] = False,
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
        super().__init__(
            policy=policy,
            env=env,
            learning_rate=learning_rate,
            n_steps=n_steps,
            n_episodes=n_episodes,
            max_episode_steps=max_episode_steps,
            max_rollout_bytes=max_rollout_bytes,
            act_in_workers=act_in_workers,
            gamma=gamma,
            discount_from_start=discount_from_start,
            gae_lambda=1.0,
            normalize_advantage=normalize_advantage,
            ent_coef=ent_coef,
            normalize_observations=normalize_observations,
            scale_actions=scale_actions,
            noise=noise,
            memory=memory,
            use_sde=use_sde,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=_init_setup_model,
            unknown=unknown,
        )

    def _resolve_recipe(self) -> Recipe:
        return Recipe("monte_carlo", dict(gamma=GAMMA))

    def _update(self, actor: Actor, data: Data, settings: Settings) -> Statistics:
        move = Move(actor, data.steps, settings)
        estimate = score.estimate(actor, self._parts.critic.update(data, actor, settings), data, settings)
        step = -settings.learning_rate * estimate.gradient
        if (kl := move.meter.after(step)) == math.inf:
            raise NumericalError("the step would make the policy non-finite")
        kl = move.take(step, kl, limit=math.inf)
        return Statistics(
            gradient_norm=float(estimate.gradient.norm()),
            step_norm=float(step.norm()),
            approx_kl=kl,
            learning_rate=settings.learning_rate,
            entropy=move.meter.entropy(),
            gradient_noise_share=noise_share(estimate, Coordinates()),
        )
