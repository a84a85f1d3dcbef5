"""Units: lets a policy's networks work on observations, actions and values of order one."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

OBSERVATION_CLIP = 10.0
INITIAL_NOISE = 0.5  # standard deviation, as a share of half the action range
UNBOUNDED = 1e6  # a wider action range stands in for infinity and says nothing about scale


class Moments(nn.Module):
    """Running mean and standard deviation. Until its first update it leaves inputs as they are."""

    count: th.Tensor
    mean: th.Tensor
    std: th.Tensor

    def __init__(self, shape: tuple[int, ...]):
        super().__init__()
        self.register_buffer("count", th.zeros((), dtype=th.long))
        self.register_buffer("mean", th.zeros(shape))
        self.register_buffer("std", th.zeros(shape))

    def update(self, samples: th.Tensor, min_share: float = 0.0) -> None:
        """Merge ``samples`` in, with the weight of their count or ``min_share``, whichever is more."""
        self.count += len(samples)
        share = max(len(samples) / int(self.count), min_share)
        samples = samples.cpu().double()
        mean, old_mean = samples.mean(0), self.mean.cpu().double()
        variance = share * (samples - mean).square().mean(0) + (1 - share) * self.std.cpu().double() ** 2
        self.std.copy_((variance + share * (1 - share) * (mean - old_mean) ** 2).sqrt())
        self.mean.copy_(old_mean.lerp(mean, share))

    def divisor(self) -> th.Tensor:
        return self.std + 1e-4

    def forward(self, x: th.Tensor) -> th.Tensor:
        return ((x - self.mean) / self.divisor()).clamp(-OBSERVATION_CLIP, OBSERVATION_CLIP) if self.count else x


class Scaling(nn.Module):
    """
    Three changes of units, each the identity until it is switched on. They are hooks, so that they fit any
    ``ActorCriticPolicy``, and buffers, so that they are saved with it.
    """

    action_center: th.Tensor
    action_radius: th.Tensor

    def __init__(self, policy: ActorCriticPolicy):
        super().__init__()
        space = policy.observation_space
        parts = space.spaces if isinstance(space, spaces.Dict) else {None: space}
        shapes = {key: part.shape for key, part in parts.items() if isinstance(part, spaces.Box) and not _is_image(part)}
        self.keys = list(shapes)
        self.observations = nn.ModuleList(Moments(shape) for shape in shapes.values())
        for extractor in {policy.pi_features_extractor, policy.vf_features_extractor}:
            extractor.register_forward_pre_hook(self._standardize)

        self.values = Moments(())
        policy.value_net.register_forward_hook(self._to_reward_units)

        log_std = getattr(policy, "log_std", None)
        self.has_gaussian_head = isinstance(log_std, nn.Parameter) and log_std.ndim == 1
        size = len(policy.log_std) if self.has_gaussian_head else 0
        self.register_buffer("action_center", th.zeros(size))
        self.register_buffer("action_radius", th.ones(size))
        if self.has_gaussian_head:
            policy.action_net.register_forward_hook(self._to_action_units)

    def _standardize(self, _module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        (obs,) = inputs
        for key, moments in zip(self.keys, self.observations, strict=True):
            obs = moments(obs) if key is None else {**obs, key: moments(obs[key])}
        return (obs,)

    def _to_reward_units(self, _module: nn.Module, _inputs: Any, output: th.Tensor) -> th.Tensor:
        return th.addcmul(self.values.mean, self.values.std, output) if self.values.count else output

    def _to_action_units(self, _module: nn.Module, _inputs: Any, output: th.Tensor) -> th.Tensor:
        return th.addcmul(self.action_center, self.action_radius, output)

    def update_observations(self, obs: th.Tensor | dict[str, th.Tensor]) -> None:
        for key, moments in zip(self.keys, self.observations, strict=True):
            assert isinstance(moments, Moments)
            moments.update(obs[str(key)] if isinstance(obs, dict) else obs)


def _is_image(space: spaces.Box) -> bool:
    return is_image_space(space) or len(space.shape) >= 3


def scaling_of(policy: ActorCriticPolicy) -> Scaling:
    """The policy's scaling, attached on first use."""
    if not hasattr(policy, "unit_scaling"):
        policy.unit_scaling = Scaling(policy).to(policy.device)
    assert isinstance(policy.unit_scaling, Scaling)
    return policy.unit_scaling


def scale_to_action_range(policy: ActorCriticPolicy, set_noise: bool) -> None:
    """Make network outputs of -1 and 1 the ends of a Box action space, and optionally size the noise to match."""
    scaling, space = scaling_of(policy), policy.action_space
    if not (scaling.has_gaussian_head and isinstance(space, spaces.Box)):
        return
    low, high = (bound.astype(np.float64).ravel() / 2 for bound in (space.low, space.high))
    bounded = (low < high) & (high - low < UNBOUNDED)
    scaling.action_center.copy_(th.as_tensor(np.where(bounded, high + low, 0.0)))
    scaling.action_radius.copy_(th.as_tensor(np.where(bounded, high - low, 1.0)))
    if set_noise:
        policy.log_std.data.copy_((INITIAL_NOISE * scaling.action_radius).log())
