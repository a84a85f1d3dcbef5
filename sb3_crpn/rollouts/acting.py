"""Sampling actions during a rollout, without the critic and, where possible, without torch."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_crpn.policies import LinearPolicy, MlpPolicy, MultiInputPolicy
from sb3_crpn.policies.actor import holding
from sb3_crpn.policies.distributions import distribution_of, has_custom_distribution
from sb3_crpn.policies.layers import only_flattens, plain_class
from sb3_crpn.policies.scaling import rescale, scaling_of
from sb3_crpn.policies.shapes import choice_sizes, flattened, has_images
from sb3_crpn.rollouts.batch import map_obs, to_tensor
from sb3_crpn.rollouts.noise import Noise

Layer = Callable[[np.ndarray], np.ndarray]
#: From observations and masks to unclipped actions and their log-probabilities
Sample = Callable[[Any, np.ndarray | None], tuple[np.ndarray, np.ndarray]]
#: Gives the values that play in the place of some of the policy's parameters
Weights = Callable[[], Mapping[nn.Parameter, th.Tensor]]

_ACTIVATIONS: dict[type, Layer] = {nn.Tanh: np.tanh, nn.ReLU: lambda x: np.maximum(x, 0)}
_CHOICES = (
    distributions.CategoricalDistribution,
    distributions.MultiCategoricalDistribution,
    distributions.BernoulliDistribution,
)
_GAUSSIAN = distributions.DiagGaussianDistribution


class Sampler:
    """A ``Sample`` on a snapshot of the weights that play. It takes a new one if a callback has changed the policy."""

    def __init__(self, policy: ActorCriticPolicy, noise: Noise, weights: Weights = dict):
        self.policy, self.noise, self.weights = policy, noise, weights
        self._take_snapshot()

    def _take_snapshot(self) -> None:
        policy, weights = self.policy, self.weights()
        watched: list[th.Tensor] = [*weights]
        if is_plain_mlp(policy):
            with holding(weights):
                self._sample = _numpy_sample(policy, self.noise)
            scaling, networks = scaling_of(policy), nn.ModuleList(_layers(policy))
            watched = [*networks.parameters(), *policy.parameters(recurse=False), scaling.action_center, scaling.action_radius]
            watched += [units for each in scaling.observations.by_key().values() for units in (each.shift, each.scale)]
        else:
            self._sample = partial(_torch_sample, policy, self.noise, weights)
        self._watched, self._seen = watched, [tensor.detach().clone() for tensor in watched]

    def __call__(self, obs: Any, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        if not all(map(th.equal, self._watched, self._seen)):
            self._take_snapshot()
        actions, log_probs = self._sample(obs, masks)
        return actions.reshape(-1, *(self.policy.action_space.shape or ())), log_probs


def to_env_actions(policy: ActorCriticPolicy, actions: np.ndarray) -> np.ndarray:
    """A new array, which the environment may keep or change."""
    space = policy.action_space
    if not isinstance(space, spaces.Box):
        return actions.copy()
    return np.minimum(np.maximum(policy.unscale_action(actions) if policy.squash_output else actions, space.low), space.high)


def _layers(policy: ActorCriticPolicy) -> list[nn.Module]:
    return [*policy.mlp_extractor.policy_net, policy.action_net]


def is_plain_mlp(policy: ActorCriticPolicy) -> bool:
    return (
        type(policy) in (MlpPolicy, MultiInputPolicy, LinearPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy)
        and policy.device.type == "cpu"
        and not has_images(policy.observation_space)
        and type(policy.action_dist) in (_GAUSSIAN, *_CHOICES)
        and only_flattens(policy.pi_features_extractor)
        and type(policy.mlp_extractor) is MlpExtractor
        and all(plain_class(layer) in (nn.Linear, *_ACTIVATIONS) for layer in _layers(policy))
        and not any(module._forward_hooks or module._forward_pre_hooks for module in policy.modules())
    )


def _gaussian(mean: np.ndarray, log_std: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
    draws = noise.normal(mean.shape)
    return mean + np.exp(log_std) * draws, -(draws * draws / 2 + (log_std + math.log(2 * math.pi) / 2)).sum(1)


def _choices(logits: np.ndarray, masks: np.ndarray | None, ends: list[int], noise: Noise) -> tuple[np.ndarray, np.ndarray]:
    """``logits`` are laid out as masks are, and each choice's stop at one of ``ends``."""
    logits = logits if masks is None else np.where(masks, logits, -np.inf)
    scores, rows = logits + noise.gumbel(logits.shape), np.arange(len(logits))
    actions, log_probs = np.empty((len(rows), len(ends)), np.int64), np.zeros(len(rows))
    for column, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        actions[:, column] = picks = scores[:, start:end].argmax(1)
        log_probs += logits[rows, start + picks] - np.logaddexp.reduce(logits[:, start:end], axis=1)
    return actions, log_probs


def _two_logits_a_bit(logits: np.ndarray) -> np.ndarray:
    return np.stack([np.zeros_like(logits), logits], axis=2).reshape(len(logits), -1)


@th.no_grad()
def _torch_sample(
    policy: ActorCriticPolicy, noise: Noise, weights: Mapping[nn.Parameter, th.Tensor], obs: Any, masks: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    device, custom = policy.device, has_custom_distribution(policy)
    tensor = map_obs(lambda x: to_tensor(x, device), obs)
    with holding(weights):
        if not custom and type(policy.action_dist) in (_GAUSSIAN, *_CHOICES):
            found: Any = policy.get_distribution(tensor).distribution
            if type(policy.action_dist) is _GAUSSIAN:
                return _gaussian(found.loc.cpu().numpy(), found.scale.log().cpu().numpy(), noise)
            logits = th.cat([each.logits for each in (found if isinstance(found, list) else [found])], dim=1).cpu().numpy()
            logits = _two_logits_a_bit(logits) if isinstance(policy.action_space, spaces.MultiBinary) else logits
            return _choices(logits, masks, np.cumsum(choice_sizes(policy.action_space)).tolist(), noise)
        # Torch's distributions take no generator
        accelerators, seed = [device] * (device.type != "cpu"), noise.seed()
        with th.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
            th.default_generator.manual_seed(seed)
            for each in accelerators:
                th.get_device_module(each).set_rng_state(th.Generator(each).manual_seed(seed).get_state(), each)
            if custom and masks is None:
                actions, _, log_probs = policy(tensor)
            else:
                distribution = distribution_of(policy, tensor, None, None if masks is None else to_tensor(masks, device))
                log_probs = distribution.log_prob(actions := distribution.sample())
    return actions.cpu().numpy(), log_probs.cpu().numpy().ravel()


def _copy(tensor: th.Tensor) -> np.ndarray:
    return tensor.detach().numpy().copy()


def _numpy_layer(layer: nn.Module) -> Layer:
    if not isinstance(layer, nn.Linear):
        return _ACTIVATIONS[type(layer)]
    weight, bias = _copy(layer.weight).T, 0.0 if layer.bias is None else _copy(layer.bias)
    return lambda x: x @ weight + bias


def _numpy_sample(policy: ActorCriticPolicy, noise: Noise) -> Sample:
    """At these sizes a torch call costs ten times its arithmetic, and more than most simulators' step."""
    scaling, space = scaling_of(policy), policy.observation_space
    standardizers = {key: each.for_arrays() for key, each in scaling.observations.by_key().items()}
    rows, layers = (1, -1) if noise.row_by_row else (-1,), list(map(_numpy_layer, _layers(policy)))
    center, radius, ends = _copy(scaling.action_center), _copy(scaling.action_radius), choice_sizes(policy.action_space)
    log_std, ends = _copy(policy.log_std) if scaling.has_gaussian_head else None, np.cumsum(ends).tolist()

    def sample(obs: Any, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        for key, standardize in standardizers.items():
            obs = (
                standardize(obs.astype(np.float32)) if key is None else {**obs, key: standardize(obs[key].astype(np.float32))}
            )
        x = flattened(space, obs)
        x = x.reshape(len(x), *rows)
        for layer in layers:
            x = layer(x)
        x = x.reshape(len(x), -1)
        if log_std is not None:
            return _gaussian(rescale(center, radius, x), log_std, noise)
        return _choices(x if x.shape[1] == ends[-1] else _two_logits_a_bit(x), masks, ends, noise)

    return sample
