"""How close a policy is to a second-order stationary point."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch as th
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces

from sb3_crpn.algorithms import settings
from sb3_crpn.algorithms.base import PolicyGradient
from sb3_crpn.critics.monte_carlo import MonteCarloCritic
from sb3_crpn.critics.value_network import predicted_values
from sb3_crpn.estimators.checks import check_second_derivatives
from sb3_crpn.estimators.derivatives import SampledHessian, causal_coefficients, policy_gradient
from sb3_crpn.parts import Settings
from sb3_crpn.policies.actor import Actor, uncompiled
from sb3_crpn.rollouts.batch import Batch, map_obs
from sb3_crpn.rollouts.collector import Collector
from sb3_crpn.rollouts.guards import check_step
from sb3_crpn.rollouts.masks import offers_masks
from sb3_crpn.rollouts.noise import Noise
from sb3_crpn.rollouts.recorders import EpisodeRecorder
from sb3_crpn.rollouts.rollout import Quota, Rollout
from sb3_crpn.solvers import CubicModel
from sb3_crpn.solvers.krylov import EigenProbe
from sb3_crpn.solvers.model import Operator

GRADIENT_GROUPS = 20
HESSIAN_SPLITS = 3
LANCZOS_STEPS = 30
_UNBIASED = partial(causal_coefficients, trace=1.0)


@dataclass(frozen=True)
class Stationarity:
    """
    Derivatives of the expected discounted cost (the negative return) in the actor's parameters.
    A figure that does not stand well clear of its noise cannot be told from zero.

    :param gradient_norm: The norm of the sampled gradient
    :param gradient_noise: The norm that sampling error alone would give
    :param min_eigenvalue: The sampled Hessian's smallest eigenvalue. Negative curvature is a way to more return.
    :param eigenvalue_noise: The spectral norm of the sampling error, which bounds how far it moves an eigenvalue
    """

    gradient_norm: float
    gradient_noise: float
    min_eigenvalue: float
    eigenvalue_noise: float


def evaluate_stationarity(model: PolicyGradient, env: GymEnv | str, n_episodes: int = 100) -> Stationarity:
    """
    Estimate the gradient and Hessian without bias, from fresh episodes. The model is not changed.

    :param model: A CRPN, ACRPN or REINFORCE model
    :param env: The environment to play in; it is reset
    :param n_episodes: How many episodes to play, at least 2. The noise falls as its square root.
    """
    n_episodes = replace(settings.COUNT, expected="a whole number of at least 2", test=lambda n: n >= 2)(
        "n_episodes", n_episodes
    )
    batch = _play(model, env, n_episodes)
    sample = next(batch.chunks())
    actor = Actor(uncompiled(model.policy), sample.obs, sample.actions)
    check_second_derivatives(actor, sample[:64])

    n_groups, episodes = min(GRADIENT_GROUPS, n_episodes), batch.episodes
    groups = [batch[episodes % n_groups == group] for group in range(n_groups)]
    sums = th.stack([policy_gradient(actor, group) for group in groups])
    gradient = sums.sum(0) / n_episodes
    scatter = sums - th.tensor([[group.n_episodes] for group in groups]).to(sums) * gradient

    # One split into halves can show no error by chance, so the noise is the root mean square over several
    splits = [episodes >> bit & 1 == 1 for bit in range(min(HESSIAN_SPLITS, (n_episodes - 1).bit_length()))]
    errors = th.stack([_spectrum(gradient, _difference(actor, batch[~mask], batch[mask])).abs().max() for mask in splits])
    return Stationarity(
        gradient_norm=float(gradient.norm()),
        gradient_noise=float(scatter.norm()) * (n_groups / (n_groups - 1)) ** 0.5 / n_episodes,
        min_eigenvalue=float(_spectrum(gradient, SampledHessian(actor, batch, _UNBIASED))[0]) / n_episodes,
        eigenvalue_noise=float(errors.square().mean().sqrt()) / n_episodes,
    )


def _difference(actor: Actor, first: Batch, second: Batch) -> Operator:
    """Of two samples' Hessians, weighted so that its mean is zero and its variance is that of their sum."""
    one, other = (SampledHessian(actor, half, _UNBIASED) for half in (first, second))
    ratio = (second.n_episodes / first.n_episodes) ** 0.5
    return lambda vector: one(vector) * ratio - other(vector) / ratio


def _play(model: PolicyGradient, env: GymEnv | str, n_episodes: int) -> Batch:
    """Whole episodes with Theorem 1's weights. The critic serves as a baseline, and nothing is bootstrapped from it."""
    venv = model._wrap_env(maybe_make_env(env, 0))
    check_for_correct_spaces(venv, model.observation_space, model.action_space)
    if venv is model.env:
        model._last_obs = None  # so that the next `learn` resets it
    policy, resolved = uncompiled(model.policy), Settings(np.random.default_rng(np.random.randint(2**31)), model.gamma, 0.0)
    buffer = type(model.rollout_buffer)(1, policy.observation_space, policy.action_space, model.device)
    recorder = EpisodeRecorder(buffer, Quota(n_episodes=n_episodes, max_episode_steps=model.max_episode_steps), venv.num_envs)
    policy.set_training_mode(False)
    obs, masked = map_obs(np.array, venv.reset()), model._use_masking and offers_masks(venv, policy)
    for count, step in enumerate(Collector(venv.num_envs, Noise(resolved.rng)).play(venv, policy, obs, True, masked), start=1):
        check_step(step, count * venv.num_envs)
        recorder.add(step)
        if recorder.full:
            break
    buffer.fill(*MonteCarloCritic().advantages(buffer, policy, resolved))
    rollout = Rollout.from_buffer(buffer)
    baseline = predicted_values(policy, rollout.steps.obs) if model.use_critic else 0.0
    return replace(rollout.steps, weights=(rollout.steps.weights + baseline) * model.gamma**rollout.ages)


def _spectrum(like: th.Tensor, operator: Operator) -> th.Tensor:
    """Ascending Ritz values, whose ends approach the operator's extreme eigenvalues."""
    probe = EigenProbe(CubicModel(like, operator).hessian_product, len(like))
    while len(probe) < LANCZOS_STEPS and not probe.exhausted:
        probe.extend()
    return probe.values
