"""Sampling actions during a rollout, without the critic and, where possible, without torch."""

import math
import operator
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
from torch.distributions import Normal

from sb3_crpn.policies import LinearPolicy, MlpPolicy, MultiInputPolicy
from sb3_crpn.policies.actor import substituting
from sb3_crpn.policies.distributions import MixedDistribution, distribution_of, has_custom_distribution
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
_KNOWN = (distributions.DiagGaussianDistribution, MixedDistribution, *_CHOICES)


class Sampler:
    """A ``Sample`` on a snapshot of the weights that play. If ``watched``, it takes a new one when the policy changes."""

    def __init__(self, policy: ActorCriticPolicy, noise: Noise, weights: Weights = dict, watched: bool = False):
        self.policy, self.noise, self.weights, self.watched = policy, noise, weights, watched
        self._shape = (-1, *(policy.action_space.shape or ()))
        self._take_snapshot()

    def _take_snapshot(self) -> None:
        policy, weights = self.policy, self.weights()
        if is_plain_mlp(policy):
            with substituting(weights):
                self._sample = _numpy_sample(policy, self.noise)
            scaling = scaling_of(policy)
            self._watch = _Watch([policy, *_layers(policy), scaling, *scaling.observations])
        else:
            self._sample = partial(_torch_sample, policy, self.noise, weights)
            self._watch = _Watch([each for each in policy.modules() if any(own in weights for own in each.parameters(False))])

    def __call__(self, obs: Any, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        policy = self.policy
        if self.watched and self._watch.has_changed():
            self._take_snapshot()
        if (policy._forward_hooks or policy._forward_pre_hooks) and not (has_custom_distribution(policy) and masks is None):
            with th.no_grad():  # only for the hooks, since nothing else here calls the policy itself
                policy(map_obs(lambda x: to_tensor(x, policy.device), obs), deterministic=True)
        actions, log_probs = self._sample(obs, masks)
        return actions.reshape(self._shape), log_probs


class _Watch:
    """Notices when some modules' own parameters, buffers or children are replaced, or their numbers edited."""

    def __init__(self, modules: list[nn.Module]):
        self._tables: list[dict[str, Any]] = [
            table for each in modules for table in (each._parameters, each._buffers, each._modules) if table
        ]
        self._members = [member for table in self._tables for member in table.values()]
        self._tensors = [member for member in self._members if isinstance(member, th.Tensor)]
        self._addresses = list(map(th.Tensor.data_ptr, self._tensors))
        # Comparing bytes is several times as fast as a call to torch
        self._arrays = [each.detach().numpy() for each in self._tensors if each.device.type == "cpu"]
        self._bytes = list(map(np.ndarray.tobytes, self._arrays))
        self._elsewhere = [(each, each.detach().clone()) for each in self._tensors if each.device.type != "cpu"]

    def has_changed(self) -> bool:
        members = [member for table in self._tables for member in table.values()]
        return not (
            all(map(operator.is_, members, self._members))
            and list(map(th.Tensor.data_ptr, self._tensors)) == self._addresses
            and list(map(np.ndarray.tobytes, self._arrays)) == self._bytes
            and all(th.equal(*pair) for pair in self._elsewhere)
        )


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
        and type(policy.action_dist) in _KNOWN
        and only_flattens(policy.pi_features_extractor)
        and type(policy.mlp_extractor) is MlpExtractor
        and all(plain_class(layer) in (nn.Linear, *_ACTIVATIONS) for layer in _layers(policy))
        and not any(module._forward_hooks or module._forward_pre_hooks for module in policy.modules() if module is not policy)
    )


def _gaussian(mean: np.ndarray, std: np.ndarray, log_peak: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
    draws = noise.normal(mean.shape, std)
    return mean + std * draws, log_peak - np.add.reduce(draws * draws, axis=1) / 2


def _std_and_log_peak(log_std: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.exp(log_std), -(log_std + math.log(2 * math.pi) / 2).sum(-1)


def _choices(logits: np.ndarray, masks: np.ndarray | None, ends: list[int], noise: Noise) -> tuple[np.ndarray, np.ndarray]:
    """``logits`` are laid out as masks are, and each choice's stop at one of ``ends``."""
    logits = logits if masks is None else np.where(masks, logits, -np.inf)
    starts = [0, *ends[:-1]]
    log_probs = logits - np.logaddexp.reduceat(logits, starts, axis=1).repeat(np.subtract(ends, starts), axis=1)
    scores = log_probs + noise.gumbel(log_probs.shape)
    actions = np.array([scores[:, start:end].argmax(1) for start, end in zip(starts, ends, strict=True)]).T
    return actions, np.add.reduce(log_probs[np.arange(len(logits))[:, None], actions + starts], axis=1)


def _draw(
    outputs: np.ndarray, spread: Any, masks: np.ndarray | None, ends: list[int], noise: Noise
) -> tuple[np.ndarray, np.ndarray]:
    """``outputs`` are any amounts' means, whose ``_std_and_log_peak`` is ``spread``, and then any choices' logits."""
    if spread is None:
        return _choices(outputs if outputs.shape[1] == ends[-1] else _two_logits_a_bit(outputs), masks, ends, noise)
    if not ends:
        return _gaussian(outputs, *spread, noise)  # type: ignore[call-arg]
    means, logits = np.split(outputs, [-ends[-1]], axis=1)
    (amounts, first), (picks, second) = _gaussian(means, *spread, noise), _choices(logits, masks, ends, noise)  # type: ignore[call-arg]
    return np.hstack([amounts, picks], dtype=np.float32), first + second


def _two_logits_a_bit(logits: np.ndarray) -> np.ndarray:
    return np.stack([np.zeros_like(logits), logits], axis=2).reshape(len(logits), -1)


@th.no_grad()
def _torch_sample(
    policy: ActorCriticPolicy, noise: Noise, weights: Mapping[nn.Parameter, th.Tensor], obs: Any, masks: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    device, custom = policy.device, has_custom_distribution(policy)
    tensor = map_obs(lambda x: to_tensor(x, device), obs)
    with substituting(weights):
        if not custom and type(policy.action_dist) in _KNOWN:
            found: Any = policy.get_distribution(tensor).distribution
            parts = found if isinstance(found, list) else [found]
            outputs = th.cat([each.loc if isinstance(each, Normal) else each.logits for each in parts], dim=1).cpu().numpy()
            spread = _std_and_log_peak(parts[0].scale.log().cpu().numpy()) if isinstance(parts[0], Normal) else None
            return _draw(outputs, spread, masks, np.cumsum(choice_sizes(policy.action_space)).tolist(), noise)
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


def _numpy_layer(layer: nn.Module, looks_up: bool) -> Layer:
    """With ``looks_up``, it takes the place of the 1 in each one-hot row."""
    if not isinstance(layer, nn.Linear):
        return _ACTIVATIONS[type(layer)]
    weight, bias = _copy(layer.weight).T, 0.0 if layer.bias is None else _copy(layer.bias)
    return lambda x: (weight[x] if looks_up else x @ weight) + bias


def _numpy_sample(policy: ActorCriticPolicy, noise: Noise) -> Sample:
    """At these sizes a torch call costs ten times its arithmetic, and more than most simulators' step."""
    scaling, space = scaling_of(policy), policy.observation_space
    standardizers = {key: each.for_arrays() for key, each in scaling.observations.by_key().items()}
    looks_up, is_flat = isinstance(space, spaces.Discrete), isinstance(space, spaces.Box)
    layers = [_numpy_layer(layer, looks_up and not index) for index, layer in enumerate(_layers(policy))]
    rows = (1,) * noise.row_by_row + (-1,) * (not looks_up)
    center, radius = _copy(scaling.action_center), _copy(scaling.action_radius)
    spread = _std_and_log_peak(_copy(policy.log_std)) if scaling.has_gaussian_head else None
    ends = np.cumsum(choice_sizes(policy.action_space)).tolist()

    def sample(obs: Any, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        for key, standardize in standardizers.items():
            obs = (
                standardize(obs.astype(np.float32)) if key is None else {**obs, key: standardize(obs[key].astype(np.float32))}
            )
        x = obs.astype(int) if looks_up else obs if is_flat else flattened(space, obs)
        x = x.reshape(len(x), *rows)
        for layer in layers:
            x = layer(x)
        x = x.reshape(len(x), -1)
        return _draw(x if spread is None else rescale(center, radius, x), spread, masks, ends, noise)

    return sample
