"""Algorithm 1 of the paper."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import explained_variance

from sb3_crpn.algorithms.base import PolicyGradient
from sb3_crpn.estimators import derivatives
from sb3_crpn.estimators.critic import critic_parameters, critic_targets, fit_critic
from sb3_crpn.estimators.divergence import KLMeter
from sb3_crpn.estimators.pace import adapt_pace, caution, remember_step
from sb3_crpn.estimators.shrinkage import hessian_trust
from sb3_crpn.estimators.weights import critic_terms
from sb3_crpn.geometry import EuclideanNorm, FisherNorm
from sb3_crpn.policies.actor import Actor
from sb3_crpn.rollouts.batch import Batch
from sb3_crpn.solvers import AUTO_DENSE_SIZE, CubicModel, CubicSolution, CubicSolver, LanczosSolver, get_solver
from sb3_crpn.solvers.dense import check_dense_size
from sb3_crpn.solvers.model import NumericalError, Operator

MAX_ALPHA_RAISES = 30
# Far below the gradient's sampling error, and within reach of float32 products
_LARGE_POLICY_SOLVER = LanczosSolver(max_products=100, tolerance=1e-2)


class Proposal(NamedTuple):
    solution: CubicSolution
    alpha: float
    step: th.Tensor
    kl: float


Solve = Callable[[float], CubicSolution]  # one model's solution, for any alpha
Search = Callable[[Solve], Proposal]  # the choice of alpha


class CRPN(PolicyGradient):
    """
    Cubic-regularized policy Newton (Maniyar et al., AISTATS 2024). Each update minimizes
    ``g.s + s.Hs/2 + alpha |s|^3/6``, where ``g`` and ``H`` are the sampled gradient and Hessian of the negative return.
    The defaults are a practical recipe, and ``PAPER_KWARGS`` the published one.

    :param policy: MlpPolicy, CnnPolicy, MultiInputPolicy, LinearPolicy, SoftmaxMlpPolicy, or an ``ActorCriticPolicy`` class
    :param env: The environment, or its Gymnasium id
    :param learning_rate: The critic's learning rate at the start of each update, or a schedule
    :param n_steps: Steps from each environment per update, or a schedule. By default 1,024 in all, and at least 16 each.
    :param n_episodes: Whole episodes per update (the paper's m) instead of ``n_steps``, or a schedule
    :param n_hessian_episodes: Episodes for the Hessian (the paper's b), or a schedule. By default the gradient's episodes.
    :param max_episode_steps: With ``n_episodes``, an episode that lasts longer is an error
    :param alpha: The weight of the cubic term, or a schedule. With ``target_kl`` it is a floor.
    :param target_kl: Alpha is raised until the step's mean KL divergence is under this. None keeps alpha fixed.
        "auto" is 0.01 for one action dimension, 0.04 for two and 0.06 for more, among which the divergence is shared.
    :param adaptive_kl: Use as little as a tenth of ``target_kl`` while successive gradients are mostly noise, and raise
        alpha's floor once the advantages have collapsed
    :param solver: auto, dense, lanczos, newton_cg, gradient_descent, cauchy, or an object with ``solve(model, alpha)``
    :param hessian: The estimator: "causal", "paper" (Theorem 1), or None for no curvature
    :param hessian_trace: How far back the causal Hessian links steps. 1 is unbiased; less has lower variance.
    :param shrink_hessian: Scale the Hessian by its measured reliability
    :param norm: The norm of the cubic term: "fisher" or "euclidean"
    :param momentum: The decay of the moving average of the gradient and the Fisher matrix
    :param gamma: The discount factor
    :param discount_from_start: Discount each step's weight from the episode's start, as Theorem 1 does
    :param use_critic: Weigh steps by generalized advantages. If False, by Monte Carlo returns.
    :param gae_lambda: The bias-variance trade-off of those advantages; unused without a critic. "auto" is
        ``1 - 0.04 sqrt(action dimensions)``, at least 0.8, since the gradient's variance grows with their number.
    :param n_critic_updates: The critic's passes over each batch
    :param batch_size: The critic's minibatch size
    :param normalize_advantage: Standardize the weights over the batch (True), in each episode ("episode"), or not
    :param ent_coef: The weight of an entropy bonus, which enters the gradient only
    :param normalize_observations: Keep running statistics of Box observations in the policy, and standardize by them
    :param scale_actions: Fit the initial policy to the range of a Box action space: its centre, its output scale and,
        unless ``policy_kwargs`` has ``log_std_init``, its noise
    :param use_sde: Must be False
    :param stats_window_size: How many episodes the logged means cover
    :param tensorboard_log: The folder for TensorBoard logs, if any
    :param policy_kwargs: Arguments for the policy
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

    alpha: float | Schedule
    target_kl: float | None
    adaptive_kl: bool
    solver: str | CubicSolver
    hessian: str | None
    hessian_trace: float
    shrink_hessian: bool
    norm: str
    momentum: float
    n_critic_updates: int
    batch_size: int

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 3e-3,
        n_steps: int | Schedule | None = None,
        *,
        n_episodes: int | Schedule | None = None,
        n_hessian_episodes: int | Schedule | None = None,
        max_episode_steps: int = 100_000,
        alpha: float | Schedule = 3.0,
        target_kl: float | Literal["auto"] | None = "auto",
        adaptive_kl: bool = True,
        solver: str | CubicSolver = "auto",
        hessian: Literal["causal", "paper"] | None = "causal",
        hessian_trace: float = 0.9,
        shrink_hessian: bool = True,
        norm: Literal["fisher", "euclidean"] = "fisher",
        momentum: float = 0.4,
        gamma: float = 0.995,
        discount_from_start: bool = False,
        use_critic: bool = True,
        gae_lambda: float | Literal["auto"] = "auto",
        n_critic_updates: int = 10,
        batch_size: int = 128,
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

    def _check_combination(self) -> None:
        super()._check_combination()
        if self.n_hessian_episodes is not None and (self.n_episodes is None or self.hessian is None):
            raise ValueError("n_hessian_episodes needs n_episodes and a hessian. Set both, or set n_hessian_episodes=None.")

    def _setup_model(self) -> None:
        dimensions = get_action_dim(self.action_space)
        if self.gae_lambda == "auto":
            self.gae_lambda = max(1 - 0.04 * math.sqrt(dimensions), 0.8)
        if self.target_kl == "auto":
            self.target_kl = min(0.01 * dimensions**2, 0.06)
        super()._setup_model()
        if self.solver == "dense":
            check_dense_size(sum(Actor.of(self.policy).sizes))

    def _adopt(self, actor: Actor, sample: Batch) -> None:
        self._critic_parameters = critic_parameters(actor, sample)
        if self.hessian is not None:
            derivatives.check_second_derivatives(actor, sample[:64])

    def _update(self, actor: Actor, batch: Batch) -> None:
        gradient, hessians = self._estimate(actor, batch)
        norm = FisherNorm(actor, batch, self._memory, self.momentum) if self.norm == "fisher" else EuclideanNorm()
        model, trust = self._cubic_model(norm, gradient, hessians)
        paced = self.adaptive_kl and self.target_kl is not None
        floor, limit = self._now("alpha"), self.target_kl or math.inf
        if paced:
            limit *= adapt_pace(gradient, norm, self._memory)
            if self.normalize_advantage:
                floor *= caution(float(self.rollout_buffer.advantages.std(dtype=float)), self._memory)
        search = partial(self._within_kl, norm=norm, kl_of=KLMeter(actor, batch), floor=floor, limit=limit)
        solution, alpha, step, kl = self._propose(model, search)
        actor.move(step)
        if paced:
            remember_step(step, float(solution.step.norm()), self._memory)

        self._log_step(gradient, step, kl)
        self.logger.record("train/alpha", alpha)
        self.logger.record("train/hessian_trust", trust)
        self.logger.record("train/min_curvature", solution.min_curvature)
        self.logger.record("train/predicted_improvement", -solution.model_value)
        self.logger.record("train/solver_products", solution.n_products)
        self.logger.record("train/solver_residual", solution.residual)
        self.logger.record("train/solver_converged", int(solution.converged))

    def _estimate(self, actor: Actor, batch: Batch) -> tuple[th.Tensor, list[derivatives.SampledHessian]]:
        """The mean gradient, and the Hessian's sums over the parts of its sample: none, one, or two halves."""
        for_gradient = for_hessian = batch
        if self.n_hessian_episodes is not None:  # the larger of the two samples is the whole batch
            m, b = self._sizes
            for_gradient, for_hessian = batch.sample_episodes(m), batch.sample_episodes(b)
        causal = partial(derivatives.causal_coefficients, trace=self.hessian_trace)
        coefficients = derivatives.paper_coefficients if self.hessian == "paper" else causal
        parts = [] if self.hessian is None else for_hessian.halves() if self.shrink_hessian else [for_hessian]
        hessians = [derivatives.SampledHessian(actor, part, coefficients) for part in parts]
        if hessians and for_hessian is for_gradient:
            total = th.stack([hessian.gradient() for hessian in hessians]).sum(0)
        else:
            total = derivatives.policy_gradient(actor, for_gradient)
        return self._mean_gradient(actor, for_gradient, total), hessians

    def _cubic_model(
        self, norm: EuclideanNorm, gradient: th.Tensor, hessians: list[derivatives.SampledHessian]
    ) -> tuple[CubicModel, float]:
        """The model in the norm's coordinates, and the factor by which its Hessian is shrunk."""
        sizes = [self._sample_size(hessian.batch) for hessian in hessians]

        def mean_of(parts: list[derivatives.SampledHessian], factor: float = 1.0) -> Operator:
            def product(vector: th.Tensor) -> th.Tensor:
                step = norm.to_step(vector)
                return norm.to_gradient(th.stack([part(step) for part in parts]).sum(0)) * (factor / sum(sizes))

            return product

        trust = float(bool(hessians))
        if hessians and self.shrink_hessian:
            heading = norm.to_gradient(self._memory.recall("gradient", default=th.randn_like(gradient)))
            halves = [mean_of([half]) for half in hessians]
            trust = hessian_trust(halves, sizes[0] / sum(sizes), heading, norm.noise(heading), self._memory)
        averaged = self._memory.average("gradient", gradient, self.momentum)
        return CubicModel(norm.to_gradient(averaged), mean_of(hessians, trust) if trust else th.zeros_like), trust

    def _solver_for(self, model: CubicModel) -> CubicSolver:
        large = self.solver == "auto" and len(model.gradient) > AUTO_DENSE_SIZE
        return _LARGE_POLICY_SOLVER if large else get_solver(self.solver)

    def _propose(self, model: CubicModel, search: Search) -> Proposal:
        return search(partial(self._solver_for(model).solve, model))

    def _within_kl(self, solve: Solve, norm: EuclideanNorm, kl_of: KLMeter, floor: float, limit: float) -> Proposal:
        """Solve, raising alpha until the step's divergence is under ``limit``. The search starts at half the last alpha."""
        alpha = floor
        if self.target_kl is not None:
            alpha = max(alpha, self._memory.number("alpha", default=0.0) / 2)
        for _ in range(MAX_ALPHA_RAISES):
            solution = solve(alpha)
            step = norm.to_step(solution.step)
            kl = kl_of(step)
            if kl < limit:
                self._memory.keep_number("alpha", alpha)
                return Proposal(solution, alpha, step, kl)
            if self.target_kl is None:
                raise NumericalError("the step would make the policy non-finite")
            alpha *= min(1.1 * (kl / limit) ** 0.7, 10.0)  # the divergence falls as 1 / alpha to 1 / alpha^2
        raise NumericalError(f"no alpha up to {alpha:.3g} gave a finite step within target_kl")

    def _train_critic(self, batch: Batch) -> Batch:
        if not self.use_critic:
            return batch
        self._update_learning_rate(self.policy.optimizer)
        terms = partial(critic_terms, self.rollout_buffer, batch, self.policy, self._unfinished)
        values, before = terms()
        targets = critic_targets(self.rollout_buffer, batch.starts)
        loss = fit_critic(self.policy, self._critic_parameters, batch, targets, self.n_critic_updates, self.batch_size)
        if not math.isfinite(loss):
            raise NumericalError("the critic's loss is not finite")
        self.logger.record("train/value_loss", loss)
        self.logger.record("train/explained_variance", explained_variance(values, targets.astype(float)))
        # The old critic has not seen this batch's states, and the new one has fitted some of its noise: use their mean
        return replace(batch, weights=batch.weights - (terms()[1] - before) / 2)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_critic_parameters"]
