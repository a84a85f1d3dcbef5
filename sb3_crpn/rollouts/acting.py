"""Sampling actions during a rollout, without the critic and, where possible, without torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor
from torch import nn

from sb3_crpn.policies import LinearPolicy, MlpPolicy
from sb3_crpn.policies.distributions import distribution_of, has_custom_distribution
from sb3_crpn.policies.layers import plain_class
from sb3_crpn.policies.scaling import rescale, scaling_of
from sb3_crpn.rollouts.batch import map_obs, to_tensor

Layer = Callable[[np.ndarray], np.ndarray]
Sampler = Callable[[Any, np.ndarray | None], np.ndarray]
_ACTIVATIONS: dict[type, Layer] = {nn.Tanh: np.tanh, nn.ReLU: lambda x: np.maximum(x, 0)}


class Noise:
    """
    The randomness of acting. It does not come from a global generator, which an environment may seed again and again.

    :param correlation: Of Gaussian noise, from one step of an episode to the next. Each step's stays standard normal.
    :param row_by_row: Round each environment's actions as if it were alone, however many there are
    """

    def __init__(self, rng: Any, correlation: float = 0.0, row_by_row: bool = False):
        self.rng, self.correlation, self.row_by_row = rng, correlation, row_by_row
        self._last: Any = 0.0
        self._kept: Any = 0.0

    def forget(self, starts: np.ndarray) -> None:
        """Called before each step, with whether each environment begins an episode."""
        if self.correlation and np.ndim(self._last):
            self._kept = np.float32(self.correlation) * ~starts[:, None]

    def normal(self, shape: tuple[int, ...]) -> np.ndarray:
        fresh = self.rng.standard_normal(shape, np.float32)
        self._last = self._kept * self._last + (1 - self._kept**2) ** 0.5 * fresh if self.correlation else fresh
        return self._last

    def gumbel(self, shape: tuple[int, ...]) -> np.ndarray:
        return self.rng.gumbel(size=shape)

    def seed(self) -> int:
        return int(self.rng.integers(2**63))


def make_sampler(policy: ActorCriticPolicy, noise: Noise) -> Sampler:
    """A function from observations and masks to unclipped actions, valid until the policy is next updated."""
    if is_plain_mlp(policy):
        return _numpy_sampler(policy, noise)
    custom, shape = has_custom_distribution(policy), (-1, *(policy.action_space.shape or ()))

    @th.no_grad()
    def sample(obs: Any, masks: np.ndarray | None) -> np.ndarray:
        tensor = map_obs(lambda x: to_tensor(x, policy.device), obs)
        if not custom and type(policy.action_dist) is DiagGaussianDistribution:
            normal: Any = policy.get_distribution(tensor).distribution
            return (normal.loc.cpu().numpy() + normal.scale.cpu().numpy() * noise.normal(normal.loc.shape)).reshape(shape)
        with th.random.fork_rng(devices=[]):  # torch's distributions take no generator
            th.default_generator.manual_seed(noise.seed())
            legal = None if masks is None else to_tensor(masks, policy.device)
            actions = policy(tensor)[0] if custom and legal is None else distribution_of(policy, tensor, None, legal).sample()
        return actions.cpu().numpy().reshape(shape)

    return sample


def to_env_actions(policy: ActorCriticPolicy, actions: np.ndarray) -> np.ndarray:
    space = policy.action_space
    return np.minimum(np.maximum(actions, space.low), space.high) if isinstance(space, spaces.Box) else actions


def _layers(policy: ActorCriticPolicy) -> list[nn.Module]:
    return [*policy.mlp_extractor.policy_net, policy.action_net]


def is_plain_mlp(policy: ActorCriticPolicy) -> bool:
    space = policy.observation_space
    return (
        type(policy) in (MlpPolicy, LinearPolicy, ActorCriticPolicy)
        and policy.device.type == "cpu"
        and isinstance(space, spaces.Box)
        and not is_image_space(space)
        and type(policy.action_dist) in (DiagGaussianDistribution, CategoricalDistribution)
        and plain_class(policy.pi_features_extractor) is FlattenExtractor
        and type(policy.mlp_extractor) is MlpExtractor
        and all(plain_class(layer) in (nn.Linear, *_ACTIVATIONS) for layer in _layers(policy))
        and not any(module._forward_hooks or module._forward_pre_hooks for module in policy.modules())
    )


def _numpy_layer(layer: nn.Module) -> Layer:
    if not isinstance(layer, nn.Linear):
        return _ACTIVATIONS[type(layer)]
    weight, bias = layer.weight.detach().numpy().T, 0.0 if layer.bias is None else layer.bias.detach().numpy()
    return lambda x: x @ weight + bias


def _numpy_sampler(policy: ActorCriticPolicy, noise: Noise) -> Sampler:
    """At these sizes a torch call costs ten times its arithmetic, and more than most simulators' step."""
    scaling, shape = scaling_of(policy), (-1, *(policy.action_space.shape or ()))
    standardizers = [standardizer.for_arrays() for standardizer in scaling.observations.by_key().values()]
    rows = (1, -1) if noise.row_by_row else (-1,)
    layers = [*standardizers, lambda x: x.reshape(len(x), *rows), *map(_numpy_layer, _layers(policy))]
    center, radius = scaling.action_center.numpy(), scaling.action_radius.numpy()
    log_std = policy.log_std.detach().numpy() if scaling.has_gaussian_head else None

    def sample(obs: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        x = obs.astype(np.float32)
        for layer in layers:
            x = layer(x)
        x = x.reshape(len(x), -1)
        if log_std is None:
            return (noise.gumbel(x.shape) + (x if masks is None else np.where(masks, x, -np.inf))).argmax(1)
        return (rescale(center, radius, x) + np.exp(log_std) * noise.normal(x.shape)).reshape(shape)

    return sample
