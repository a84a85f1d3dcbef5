"""Units: lets a policy's networks work on observations, actions and values of order one."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_crpn.migrations.policies import opens_older_scalings, scaling_state
from sb3_crpn.policies.layers import Rescaled, Standardized, put_in_units
from sb3_crpn.policies.moments import Moments, Standardizers
from sb3_crpn.policies.shapes import amounts_of, choice_sizes

UNBOUNDED = 1e6  # a wider action range stands in for infinity and says nothing about scale
FAINT_NOISE = 0.01
_HEADS = ("action_net", "value_net")


def rescale(center: Any, radius: Any, output: Any) -> Any:
    """For tensors or for arrays."""
    return center + radius * output


@opens_older_scalings(Standardizers, Moments)
class Scaling(nn.Module):
    """
    The buffers of three changes of units, each the identity until it is switched on. No ``forward`` branches on them,
    so the policy exports and compiles.

    :ivar action_center: With ``action_radius``, for each output of a Gaussian head. Any logits follow the amounts, unchanged.
    :ivar initial_sizes: The largest weight of each head when it was built, by which an untrained one is known
    :ivar mask_flag: Its length is ``needs_masks``, which arithmetic on a state dict's values thus cannot change
    """

    action_center: th.Tensor
    action_radius: th.Tensor
    initial_sizes: th.Tensor
    mask_flag: th.Tensor

    def __init__(self, policy: ActorCriticPolicy):
        super().__init__()
        self.observations = Standardizers(policy.observation_space)
        self.values = Moments(())
        log_std = getattr(policy, "log_std", None)
        self.has_gaussian_head = isinstance(log_std, nn.Parameter) and log_std.ndim == 1
        size = len(policy.log_std) + sum(choice_sizes(policy.action_space)) if self.has_gaussian_head else 0
        self.register_buffer("action_center", th.zeros(size))
        self.register_buffer("action_radius", th.ones(size))
        sizes = [_largest_weight(getattr(policy, head).state_dict()) for head in _HEADS]
        self.register_buffer("initial_sizes", th.tensor(sizes))
        self.register_buffer("mask_flag", th.zeros(0))

    @property
    def needs_masks(self) -> bool:
        """Whether the policy was last trained under action masks."""
        return len(self.mask_flag) > 0

    @needs_masks.setter
    def needs_masks(self, needed: bool) -> None:
        self.mask_flag = self.mask_flag.new_zeros(int(needed))

    def to_reward_units(self, output: th.Tensor) -> th.Tensor:
        return rescale(self.values.mean, self.values.std, output)

    def to_action_units(self, output: th.Tensor) -> th.Tensor:
        return rescale(self.action_center, self.action_radius, output)


def _largest_weight(head_state: dict[str, th.Tensor]) -> float:
    return max((float(value.abs().max()) for value in head_state.values() if value.ndim > 1), default=0.0)


def _under(prefix: str, state: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _complete_state(policy: ActorCriticPolicy, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Before a state dict is loaded: older formats lack some buffers, and weights trained elsewhere expect no scaling."""
    own = prefix + "unit_scaling."
    stored = _under(own, state)
    if not stored and _under(f"{prefix}action_net.", state):
        stored = Scaling(policy).state_dict() | dict(initial_sizes=scaling_of(policy).initial_sizes)
    stored = scaling_state(stored, _largest_weight(_under(f"{prefix}value_net.", state)))
    if "mask_flag" in stored:
        scaling_of(policy).needs_masks = len(stored["mask_flag"]) > 0
    for key in [key for key in state if key.startswith(own)]:
        del state[key]
    state.update({own + key: value for key, value in stored.items()})


def scaling_of(policy: ActorCriticPolicy) -> Scaling:
    """The policy's scaling, attached on first use."""
    if not hasattr(policy, "unit_scaling"):
        scaling = policy.unit_scaling = Scaling(policy).to(policy.device)
        for extractor in {policy.pi_features_extractor, policy.vf_features_extractor}:
            put_in_units(extractor, Standardized, scaling.observations)
        put_in_units(policy.value_net, Rescaled, scaling.to_reward_units)
        if scaling.has_gaussian_head:
            put_in_units(policy.action_net, Rescaled, scaling.to_action_units)
        policy.register_load_state_dict_pre_hook(_complete_state)
    assert isinstance(policy.unit_scaling, Scaling)
    return policy.unit_scaling


def is_untrained(policy: ActorCriticPolicy, head: str) -> bool:
    """Whether "action_net" or "value_net" still has the weights that it was built with."""
    return _largest_weight(getattr(policy, head).state_dict()) == float(scaling_of(policy).initial_sizes[_HEADS.index(head)])


def action_range(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the half-width of each dimension. Where the bounds give no scale: 1, about the legal point nearest 0."""
    low, high = (bound.astype(np.float64).ravel() / 2 for bound in (space.low, space.high))
    bounded, margin = (low < high) & (high - low < UNBOUNDED), np.minimum(high - low, 1.0)
    center = np.where(bounded, high + low, 2 * np.clip(0.0, low + margin / 2, high - margin / 2))
    return center.astype(np.float32), np.where(bounded, high - low, 1.0).astype(np.float32)


class ActionUnits(NamedTuple):
    """Units in which a Box's actions are of order 1, and its bounds in those units."""

    center: th.Tensor
    radius: th.Tensor
    low: th.Tensor
    high: th.Tensor

    @classmethod
    def of(cls, policy: ActorCriticPolicy) -> "ActionUnits":
        """The range's own, unless the policy works on a smaller scale: the bounds may then stand for "unbounded"."""
        space, scaling = amounts_of(policy.action_space), scaling_of(policy)
        assert space is not None
        arrays = *action_range(space), space.low.ravel(), space.high.ravel()
        center, radius, low, high = (th.as_tensor(array.astype(np.float32), device=policy.device) for array in arrays)
        own = scaling.action_radius[: len(radius)].abs() if scaling.has_gaussian_head else th.ones_like(radius)
        own_center = scaling.action_center[: len(radius)] if scaling.has_gaussian_head else th.zeros_like(radius)
        center, radius = th.where(own < radius, own_center.clamp(low, high), center), th.minimum(own, radius)
        return cls(center, radius, (low - center) / radius, (high - center) / radius)

    def clipped(self, actions: th.Tensor) -> th.Tensor:
        return ((actions - self.center) / self.radius).clamp(self.low, self.high)


def scale_to_action_range(policy: ActorCriticPolicy, noise: float | None) -> None:
    """Make network outputs of -1 and 1 the ends of a Box action space, and set the noise, if given, in those units."""
    scaling, space = scaling_of(policy), amounts_of(policy.action_space)
    if not scaling.has_gaussian_head or space is None or policy.squash_output:
        return
    center, radius = action_range(space)
    scaling.action_center[: len(center)].copy_(th.as_tensor(center))
    scaling.action_radius[: len(radius)].copy_(th.as_tensor(radius))
    if noise is not None:
        policy.log_std.data.copy_((noise * scaling.action_radius[: len(radius)]).log())
    elif (noise := float(np.exp(policy.log_std_init))) < FAINT_NOISE * radius.max() and radius.max() > 1:
        warnings.warn(
            f"log_std_init={policy.log_std_init} is in the actions' own units, as in SB3: a noise of {noise:.3g} on a range "
            f"of {2 * radius.max():.4g}, which hardly explores. Leave it out, to fit the noise to the range. If the "
            "bounds only stand for 'unbounded', pass scale_actions=False.",
            stacklevel=2,
        )
