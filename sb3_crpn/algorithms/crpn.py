"""Algorithm 1 of the paper."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Literal

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_crpn.actions.noise import widen_noise
from sb3_crpn.algorithms import recipes
from sb3_crpn.algorithms.configured import Parts
from sb3_crpn.algorithms.replaying import ReplayLearner
from sb3_crpn.algorithms.statistics import SolveStatistics, Statistics, noise_share
from sb3_crpn.critics.action_value import ActionValueCritic
from sb3_crpn.critics.base import Critic, Data
from sb3_crpn.estimators.checks import check_second_derivatives
from sb3_crpn.exploration.search import Search
from sb3_crpn.parts import Recipe, Settings
from sb3_crpn.policies.actor import Actor, uncompiled
from sb3_crpn.rollouts.acting import Weights
from sb3_crpn.rollouts.batch import Batch
from sb3_crpn.rollouts.noise import Holding
from sb3_crpn.solvers import CubicSolver
from sb3_crpn.solvers.dense import check_dense_size
from sb3_crpn.steps.averaging import Averaging
from sb3_crpn.steps.norms import NORMS, Norm
from sb3_crpn.steps.rules import CubicRule
from sb3_crpn.steps.smoothing import Smoothing
from sb3_crpn.steps.units import Move


@dataclass
class CubicParts(Parts):
    KIND = "cubic parts"

    norm: Norm
    rule: CubicRule
    smoothing: Smoothing = field(default_factory=Smoothing)
    averaging: Averaging = field(default_factory=Averaging)
    search: Search = field(default_factory=Search)


class CRPN(ReplayLearner):
    """
    Cubic-regularized policy Newton (Maniyar et al., AISTATS 2024). Each update minimizes
    ``g.s + s.Hs/2 + alpha |s|^3/6``, where ``g`` and ``H`` are the sampled gradient and Hessian of the negative return.
    The defaults are a practical recipe, and ``PAPER_KWARGS`` the published one.

    :param policy: MlpPolicy, CnnPolicy, MultiInputPolicy, LinearPolicy, SoftmaxMlpPolicy, or an ``ActorCriticPolicy`` class
    :param env: The environment, or its Gymnasium id
    :param learning_rate: The critic's learning rate, or a schedule
    :param n_steps: Steps from each environment per update, or a schedule. By default 256 in all and at least 8 each with
        the action-value critic, and otherwise 1,024 (256 on images) and 16.
    :param critic: "action_value" differentiates a learned ``Q(s, a)``, and "value" weighs steps by their advantages.
        "auto" is the first, except on large images, for unbounded actions, or if an argument marked * is given.
    :param max_replay_bytes: The most memory that the action-value critic keeps of past steps
    :param hindsight: Also learn from steps as if their goal had been what they achieved. "auto" does so under the
        action-value critic, given ``achieved_goal``, ``desired_goal`` and the environment's ``compute_reward``.
    :param n_episodes: * Whole episodes per update (the paper's m) instead of ``n_steps``, or a schedule
    :param n_hessian_episodes: * Episodes for the Hessian (the paper's b), or a schedule. By default the gradient's.
    :param max_episode_steps: With ``n_episodes``, an episode that lasts longer is an error
    :param max_rollout_bytes: A larger rollout is refused before it is allocated
    :param act_in_workers: With a ``RayVecEnv``, send the policy to its workers and take whole segments back
    :param alpha: The weight of the cubic term, or a schedule. With ``target_kl`` it is a floor.
    :param target_kl: Alpha is raised until the update's mean KL divergence is under this, or a schedule. None keeps alpha
        fixed. With the action-value critic "auto" is 0.2, plus 0.1 for each continuous action, up to 1.
        Otherwise it is 0.04.
    :param adaptive_kl: Take smaller steps when gradients are noisy or the task is nearly solved. "auto" does so unless the
        critic is the action-value one.
    :param solver: auto, dense, lanczos, newton_cg, gradient_descent, cauchy, or an object with ``solve(model, alpha)``
    :param hessian: The estimator: "causal" (the pathwise one with the action-value critic), * "paper" (Theorem 1), or None
    :param hessian_trace: * How far back the causal Hessian links steps. 1 is unbiased; the default, 0.9, varies less.
    :param shrink_hessian: Scale the Hessian by its measured reliability. "auto" does so unless the critic is the
        action-value one.
    :param norm: The norm of the cubic term: "fisher" or "euclidean"
    :param momentum: The decay of the moving average of the gradient and the Fisher matrix. "auto" is 0.4, or 0 with
        the action-value critic.
    :param averaging: The policy is a moving average, with this decay, of the steps' results, while training goes on from
        the last result. "auto" is 0.98 with the action-value critic, else 0. Unused with ``epsilon``.
    :param gamma: The discount factor. "auto" is 0.995.
    :param discount_from_start: * Discount each step's weight from the episode's start, as Theorem 1 does
    :param use_critic: * False weighs steps by Monte Carlo returns
    :param gae_lambda: The bias-variance trade-off of the critic's returns. The default, "auto", is 0.8 with the action-value
        critic, or 0.95 for choices, and otherwise 0.92.
    :param n_critic_updates: How many samples the critic trains on for each new step. "auto" is 64 from the replay, else 10.
    :param batch_size: The critic's minibatch size. "auto" is 128, or 512 for the action-value critic.
    :param normalize_advantage: Standardize the weights over the batch (the default), * by "episode", or * not
    :param ent_coef: The weight of an entropy bonus, which enters the gradient only, or a schedule
    :param normalize_observations: Keep running statistics of Box observations in the policy, and standardize by them
    :param scale_actions: Fit the initial policy to the range of a Box action space: its centre, its output scale and,
        unless ``policy_kwargs`` has ``log_std_init``, its noise
    :param noise: A Gaussian policy's standard deviation as a share of half the action range, or a schedule. With "auto",
        the run finds it.
    :param memory: Give the policy and the critic the last three steps, and a slow trace of the episode so far. A sequence
        of decays gives a trace for each instead.
    :param use_sde: Must be False
    :param stats_window_size: How many episodes the logged means cover
    :param tensorboard_log: The folder for TensorBoard logs, if any
    :param policy_kwargs: Arguments for the policy. ``net_arch=dict(pi=..., qf=...)`` also sizes the critic.
    :param verbose: 0 for silence, 1 for logs, 2 for debugging
    :param seed: The seed of the pseudo-random generators
    :param device: cpu, cuda, ..., or auto
    :param _init_setup_model: Whether to build the networks now
    """

    PAPER_KWARGS: ClassVar[dict[str, Any]] = dict(
        n_episodes=50,
        alpha=1e3,
        target_kl=None,
        solver="newton_cg",
        hessian="paper",
        shrink_hessian=False,
        norm="euclidean",
        momentum=0.0,
        gamma=0.99,
        use_critic=False,
        normalize_advantage="episode",
        normalize_observations=False,
        scale_actions=False,
    )

    _RULE: ClassVar[type[CubicRule]] = CubicRule
    _parts: CubicParts

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 3e-3,
        n_steps: int | Schedule | None = None,
        *,
        critic: Literal["auto", "value", "action_value"] = "auto",
        max_replay_bytes: int = 2**31,
        hindsight: bool | Literal["auto"] = "auto",
        n_episodes: int | Schedule | None = None,
        n_hessian_episodes: int | Schedule | None = None,
        max_episode_steps: int = 100_000,
        max_rollout_bytes: int = 2**32,
        act_in_workers: bool = False,
        alpha: float | Schedule = 3.0,
        target_kl: float | Schedule | Literal["auto"] | None = "auto",
        adaptive_kl: bool | Literal["auto"] = "auto",
        solver: str | CubicSolver = "auto",
        hessian: Literal["causal", "paper"] | None = "causal",
        hessian_trace: float | None = None,
        shrink_hessian: bool | Literal["auto"] = "auto",
        norm: Literal["fisher", "euclidean"] = "fisher",
        momentum: float | Literal["auto"] = "auto",
        averaging: float | Literal["auto"] = "auto",
        gamma: float | Literal["auto"] = "auto",
        discount_from_start: bool | None = None,
        use_critic: bool = True,
        gae_lambda: float | Literal["auto"] | None = None,
        n_critic_updates: int | Literal["auto"] = "auto",
        batch_size: int | Literal["auto"] = "auto",
        normalize_advantage: bool | Literal["episode"] | None = None,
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
        self.critic: str = critic
        self.max_replay_bytes = max_replay_bytes
        self.hindsight = hindsight
        self.n_hessian_episodes = n_hessian_episodes
        self.alpha = alpha
        self.target_kl = target_kl
        self.adaptive_kl = adaptive_kl
        self.solver = solver
        self.hessian = hessian
        self.hessian_trace = hessian_trace
        self.shrink_hessian = shrink_hessian
        self.norm = norm
        self.momentum = momentum
        self.averaging = averaging
        self.use_critic = use_critic
        self.n_critic_updates = n_critic_updates
        self.batch_size = batch_size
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
            gae_lambda=gae_lambda,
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
        return recipes.resolve(vars(self), self.policy)

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.n_hessian_episodes is not None and (self.n_episodes is None or self.hessian is None):
            raise ValueError("n_hessian_episodes needs n_episodes and a hessian. Set both, or set n_hessian_episodes=None.")
        few = isinstance(self.n_steps, int) and self.n_steps < self._recipe.min_steps
        if few and self._recipe.critic == "action_value" and self.n_steps * self.n_envs < self._recipe.batch_steps / 2:
            warnings.warn(
                f"n_steps={self.n_steps} is the number of steps between updates, as in PPO, and so few cost many times the "
                "CPU. It is not SAC's or DQN's n-step return: leave it out, and set gae_lambda for that.",
                stacklevel=2,
            )
        if self.solver == "dense":
            check_dense_size(sum(Actor.of(self.policy).sizes))

    def _build_parts(self, critic: Critic) -> CubicParts:
        return CubicParts(critic, NORMS[self.norm](), self._RULE())

    def _follow_parts(self) -> None:
        if type(self._parts.norm) is not NORMS[self.norm]:
            self._parts.norm = NORMS[self.norm]()
        super()._follow_parts()

    def _playing_weights(self) -> Weights:
        if (
            self._actor
            and self._actor.describes(uncompiled(self.policy))
            and (scout := self._parts.search.playing(self._actor))
        ):
            return partial(scout.weights, self._actor)
        if not self._parts.averaging.has_lead(self._settings()):
            return dict
        policy = uncompiled(self.policy)
        actor = self._actor if self._actor and self._actor.describes(policy) else Actor.at(policy, self._last_obs)
        return partial(self._parts.averaging.latest_weights, actor)

    def _holding(self) -> Holding:
        return self._parts.search.holding(uncompiled(self.policy), self._settings())

    def _check_actor(self, actor: Actor, sample: Batch) -> None:
        if self.solver == "dense":
            check_dense_size(sum(actor.sizes))
        if self.hessian is not None:
            check_second_derivatives(actor, sample)

    def _update(self, actor: Actor, data: Data, settings: Settings) -> Statistics:
        parts = self._parts
        average = parts.averaging.move_to_latest(actor, settings)
        move = Move(actor, data.steps, settings)
        settings = parts.smoothing.skipping_hessian(settings)
        signal = parts.critic.update(data._replace(searching=parts.search.weight), actor, settings)
        estimate = recipes.CRITICS[self._recipe.critic].estimator(actor, signal, data, settings)
        coordinates = parts.norm.coordinates(actor, estimate, settings)
        model, trust = parts.smoothing.model(estimate, coordinates, settings)
        bounds = parts.rule.bounds(estimate.gradient, coordinates, signal.kl_limit, signal.spread, settings)
        settings = settings if trust else replace(settings, hessian=None)
        proposal = parts.rule.propose(model, coordinates, bounds, move.meter, estimate.accuracy, settings)
        kl = move.take(proposal.step, proposal.kl, bounds.limit, signal.recent)
        if signal.min_noise is not None:
            widen_noise(actor.policy, signal.min_noise)
        if average:
            parts.averaging.move_to_average(actor, average._replace(parameters=move.carried(average.parameters)))
        if isinstance(parts.critic, ActionValueCritic):
            if scout := parts.search.fitting(actor):
                scout.theta = move.carried(scout.theta)
            if data.logged is None:
                parts.search.update(data, actor, parts.critic, self.n_envs, settings)
        return Statistics(
            gradient_norm=float(estimate.gradient.norm()),
            step_norm=float(proposal.step.norm()),
            approx_kl=kl,
            entropy=move.meter.entropy(),
            gradient_noise_share=noise_share(estimate, coordinates),
            search_share=parts.search.share if data.replay else None,
            critic=signal.report,
            solve=SolveStatistics.of(proposal, bounds, trust),
            stationary=proposal.stationary,
        )
