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
from stable_baselines3.common.utils import obs_as_tensor
from torch import nn

from sb3_crpn.policies import LinearPolicy, MlpPolicy
from sb3_crpn.policies.actor import has_custom_distribution
from sb3_crpn.policies.scaling import OBSERVATION_CLIP, Moments, scaling_of

Layer = Callable[[np.ndarray], np.ndarray]
_ACTIVATIONS: dict[type, Layer] = {nn.Tanh: np.tanh, nn.ReLU: lambda x: np.maximum(x, 0)}


def make_sampler(policy: ActorCriticPolicy) -> Callable[[Any], np.ndarray]:
    """A function from a batch of observations to unclipped actions, valid until the policy is next updated."""
    if _is_plain_mlp(policy):
        return _numpy_sampler(policy)
    custom, shape = has_custom_distribution(policy), (-1, *(policy.action_space.shape or ()))

    @th.no_grad()
    def sample(obs: Any) -> np.ndarray:
        tensor = obs_as_tensor(obs, policy.device)
        actions = policy(tensor)[0] if custom else policy.get_distribution(tensor).get_actions()
        return actions.cpu().numpy().reshape(shape)

    return sample


def to_env_actions(policy: ActorCriticPolicy, actions: np.ndarray) -> np.ndarray:
    space = policy.action_space
    return np.minimum(np.maximum(actions, space.low), space.high) if isinstance(space, spaces.Box) else actions


def _is_plain_mlp(policy: ActorCriticPolicy) -> bool:
    space, scaling = policy.observation_space, scaling_of(policy)
    hooks = [
        hook for module in policy.modules() for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    ]
    return (
        type(policy) in (MlpPolicy, LinearPolicy, ActorCriticPolicy)
        and policy.device.type == "cpu"
        and isinstance(space, spaces.Box)
        and not is_image_space(space)
        and type(policy.action_dist) in (DiagGaussianDistribution, CategoricalDistribution)
        and type(policy.pi_features_extractor) is FlattenExtractor
        and type(policy.mlp_extractor) is MlpExtractor
        and all(type(layer) in (nn.Linear, *_ACTIVATIONS) for layer in (*policy.mlp_extractor.policy_net, policy.action_net))
        and all(getattr(hook, "__self__", None) is scaling for hook in hooks)
    )


def _numpy_layer(layer: nn.Module) -> Layer:
    if not isinstance(layer, nn.Linear):
        return _ACTIVATIONS[type(layer)]
    weight, bias = layer.weight.detach().numpy().T, 0.0 if layer.bias is None else layer.bias.detach().numpy()
    return lambda x: x @ weight + bias


def _numpy_sampler(policy: ActorCriticPolicy) -> Layer:
    """At these sizes a torch call costs ten times its arithmetic, and more than most simulators' step."""
    scaling, shape = scaling_of(policy), (-1, *(policy.action_space.shape or ()))
    layers = [_numpy_layer(layer) for layer in (*policy.mlp_extractor.policy_net, policy.action_net)]
    for moments in scaling.observations:
        if isinstance(moments, Moments) and moments.count:
            layers.insert(0, _numpy_standardizer(moments))
    center, radius = scaling.action_center.numpy(), scaling.action_radius.numpy()
    log_std = policy.log_std.detach().numpy() if scaling.has_gaussian_head else None

    def sample(obs: np.ndarray) -> np.ndarray:
        x = obs.reshape(len(obs), -1).astype(np.float32)
        for layer in layers:
            x = layer(x)
        if log_std is None:
            return (x + np.random.gumbel(size=x.shape)).argmax(1)
        noise = np.random.standard_normal(x.shape).astype(np.float32)
        return (center + radius * x + np.exp(log_std) * noise).reshape(shape)

    return sample


def _numpy_standardizer(moments: Moments) -> Layer:
    mean, divisor = moments.mean.numpy().ravel(), moments.divisor().numpy().ravel()
    return lambda x: np.minimum(np.maximum((x - mean) / divisor, -OBSERVATION_CLIP), OBSERVATION_CLIP)
