"""Which critic a task gets, and the defaults that follow from that and from the size of its actions."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.estimators.pathwise import target_noise
from sb3_crpn.policies.actor import Actor
from sb3_crpn.policies.distributions import has_custom_distribution
from sb3_crpn.policies.moments import has_images
from sb3_crpn.policies.scaling import UNBOUNDED

#: Benchmark records carry it. Raise it with any change to how the defaults learn, so that older runs drop out of the tables.
DEFAULTS_VERSION = 5
#: Arguments that only the episode-return estimators have. None means that one was not given.
EPISODE_RETURN_ARGUMENTS = (
    "n_episodes",
    "n_hessian_episodes",
    "gae_lambda",
    "normalize_advantage",
    "hessian_trace",
    "discount_from_start",
)
MIN_NOISE = 0.3
MANY_ACTIONS = 10  # from here on, the action-value critic cannot tell the rewards of a long horizon from its risks


class Collection(NamedTuple):
    """
    :param batch_steps: From all environments together, as long as each takes ``min_steps``
    :param noise: A new policy's standard deviation, as a share of half the action range
    :param correlation: Of that noise, from step to step
    """

    batch_steps: int = 1024
    min_steps: int = 16
    noise: float = 0.5
    correlation: float = 0.0


def collection(critic: str, dimensions: int, images: bool) -> Collection:
    """Few actions need bold, lasting noise to get anywhere. With many, that only throws a robot on its back."""
    if critic == "value":
        return Collection(256) if images else Collection()  # a network for images needs more steps to find its features
    noise = max(math.sqrt(0.5 / dimensions), MIN_NOISE, target_noise(dimensions))
    return Collection(512, 8, min(noise, 0.5), 0.9**dimensions)


def arguments(critic: str, dimensions: int, images: bool) -> dict[str, Any]:
    """What "auto" and None stand for."""
    shared = dict(
        gae_lambda=max(1 - 0.04 * math.sqrt(dimensions), 0.8),
        normalize_advantage=True,
        hessian_trace=0.9,
        discount_from_start=False,
        gamma=0.99 if critic != "value" and dimensions >= MANY_ACTIONS else 0.995,
        averaging=0.0 if critic == "value" else 0.92,
    )
    if critic == "value":
        target_kl = min(max(0.01 * dimensions**2, 0.03 * images), 0.06)
        return shared | dict(target_kl=target_kl, adaptive_kl=True, momentum=0.4, n_critic_updates=10, batch_size=128)
    return shared | dict(target_kl=0.7, adaptive_kl=False, momentum=0.0, n_critic_updates=32, batch_size=256)


def _obstacle(policy: ActorCriticPolicy) -> str | None:
    """Why the action-value critic cannot serve this policy, if it cannot."""
    space = policy.action_space
    if not isinstance(space, spaces.Box) or (space.high.astype(np.float64) / 2 - space.low / 2 >= UNBOUNDED).any():
        return "the actions are not a bounded Box"
    if has_images(policy.observation_space):
        return "the observations hold images"
    gaussian = type(policy.action_dist) is DiagGaussianDistribution
    if not gaussian or (has_custom_distribution(policy) and not Actor.of(policy).shows_distribution):
        return "the policy's distribution is not SB3's diagonal Gaussian"
    return None


def episode_return_settings(given: Mapping[str, Any]) -> list[str]:
    """The names of those settings that rule the action-value critic out."""
    names = [name for name in EPISODE_RETURN_ARGUMENTS if given.get(name) is not None]
    return names + [name for name, value in [("hessian", "paper"), ("use_critic", False)] if given.get(name) == value]


def choose_critic(wanted: str, policy: ActorCriticPolicy, given: dict[str, Any]) -> tuple[str, str | None]:
    """The critic's name and, where "auto" could not take the action-value critic, why. ``given`` are the user's settings."""
    if wanted == "value":
        return wanted, None
    conflicts = episode_return_settings(given)
    named = " and ".join(f"{name}={given[name]!r}" for name in conflicts)
    reason = f"only the episode-return estimators take {named}" if conflicts else _obstacle(policy)
    if reason and wanted == "action_value":
        remedy = "Leave that out, or pass" if conflicts else "Pass"
        raise ValueError(f'critic="action_value" cannot be used, since {reason}. {remedy} critic="value".')
    return "value" if reason else "action_value", reason
