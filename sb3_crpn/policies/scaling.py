"""Units: lets a policy's networks work on observations, actions and values of order one."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_crpn.policies.layers import Rescaled, Standardized, put_in_units
from sb3_crpn.policies.moments import NO_CLIP, OBSERVATION_CLIP, Moments, Standardizers

UNBOUNDED = 1e6  # a wider action range stands in for infinity and says nothing about scale
FAINT_NOISE = 0.01
_HEADS = ("action_net", "value_net")


def rescale(center: Any, radius: Any, output: Any) -> Any:
    """For tensors or for arrays."""
    return center + radius * output


class Scaling(nn.Module):
    """
    The buffers of three changes of units, each the identity until it is switched on. No ``forward`` branches on them,
    so the policy exports and compiles.

    :ivar birthmarks: The largest weight of each head when it was built, by which an untrained one is known
    """

    action_center: th.Tensor
    action_radius: th.Tensor
    birthmarks: th.Tensor

    def __init__(self, policy: ActorCriticPolicy):
        super().__init__()
        self.observations = Standardizers(policy.observation_space)
        self.values = Moments(())
        log_std = getattr(policy, "log_std", None)
        self.has_gaussian_head = isinstance(log_std, nn.Parameter) and log_std.ndim == 1
        size = len(policy.log_std) if self.has_gaussian_head else 0
        self.register_buffer("action_center", th.zeros(size))
        self.register_buffer("action_radius", th.ones(size))
        self.register_buffer("birthmarks", th.tensor([_mark(getattr(policy, head).state_dict()) for head in _HEADS]))

    def to_reward_units(self, output: th.Tensor) -> th.Tensor:
        return rescale(self.values.mean, self.values.std, output)

    def to_action_units(self, output: th.Tensor) -> th.Tensor:
        return rescale(self.action_center, self.action_radius, output)

    # A policy that was pickled whole in format 1 calls these three as hooks, and has that format's buffers

    def _standardize(self, _module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self.observations(*inputs),)

    def _to_reward_units(self, _module: nn.Module, _inputs: Any, output: th.Tensor) -> th.Tensor:
        return self.to_reward_units(output)

    def _to_action_units(self, _module: nn.Module, _inputs: Any, output: th.Tensor) -> th.Tensor:
        return self.to_action_units(output)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "keys" in state:
            stored = _from_format_1(self.state_dict(), value_mark=-1.0)
            boxes = [spaces.Box(0, 1, tuple(moments.mean.shape)) for moments in self.observations]  # type: ignore[arg-type]
            keys = vars(self).pop("keys")
            self.observations = Standardizers(boxes[0] if keys == [None] else spaces.Dict(list(zip(keys, boxes, strict=True))))
            self.values = Moments(())
            self.register_buffer("birthmarks", th.zeros(2))
            self.to(self.action_radius.device).load_state_dict(stored)


def _mark(head_state: dict[str, th.Tensor]) -> float:
    return max((float(value.abs().max()) for value in head_state.values() if value.ndim > 1), default=0.0)


def _under(prefix: str, state: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _from_format_1(state: dict[str, th.Tensor], value_mark: float) -> dict[str, th.Tensor]:
    """There the statistics were always in force, with 1e-4 added to the deviation, unless their count was 0."""
    state = state | dict(birthmarks=th.tensor([-1.0, value_mark]))
    for name in [key.removesuffix("count") for key in state if key.endswith(".count")]:
        count, mean, std = (state[name + field] for field in ("count", "mean", "std"))
        state |= {name + "count": count.float(), name + "std": std if count else th.ones_like(std)}
        if name != "values.":
            scale, clip = (std + 1e-4, OBSERVATION_CLIP) if count else (th.ones_like(std), NO_CLIP)
            state |= {name + "shift": mean, name + "scale": scale, name + "clip": th.tensor(clip)}
    return state


def _complete_state(policy: ActorCriticPolicy, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Before a state dict is loaded: format 1 lacks some buffers, and weights trained elsewhere expect no scaling."""
    own = prefix + "unit_scaling."
    stored = _under(own, state)
    if not stored and _under(f"{prefix}action_net.", state):
        stored = Scaling(policy).state_dict() | dict(birthmarks=scaling_of(policy).birthmarks)
    elif "values.count" in stored and "birthmarks" not in stored:
        stored = _from_format_1(stored, _mark(_under(f"{prefix}value_net.", state)))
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
    return _mark(getattr(policy, head).state_dict()) == float(scaling_of(policy).birthmarks[_HEADS.index(head)])


def action_range(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the half-width of each dimension; 0 and 1 where the bounds say nothing."""
    low, high = (bound.astype(np.float64).ravel() / 2 for bound in (space.low, space.high))
    bounded = (low < high) & (high - low < UNBOUNDED)
    return np.where(bounded, high + low, 0.0).astype(np.float32), np.where(bounded, high - low, 1.0).astype(np.float32)


class ActionUnits(NamedTuple):
    """Units in which a Box's actions are of order 1, and its bounds in those units."""

    center: th.Tensor
    radius: th.Tensor
    low: th.Tensor
    high: th.Tensor

    @classmethod
    def of(cls, policy: ActorCriticPolicy) -> "ActionUnits":
        """The range's own, unless the policy works on a smaller scale: the bounds may then stand for "unbounded"."""
        space, scaling = policy.action_space, scaling_of(policy)
        assert isinstance(space, spaces.Box)
        arrays = *action_range(space), space.low.ravel(), space.high.ravel()
        center, radius, low, high = (th.as_tensor(array.astype(np.float32), device=policy.device) for array in arrays)
        own = scaling.action_radius if scaling.has_gaussian_head else th.ones_like(radius)
        own_center = scaling.action_center if scaling.has_gaussian_head else th.zeros_like(radius)
        center, radius = th.where(own < radius, own_center.clamp(low, high), center), th.minimum(own, radius)
        return cls(center, radius, (low - center) / radius, (high - center) / radius)

    def clipped(self, actions: th.Tensor) -> th.Tensor:
        return ((actions - self.center) / self.radius).clamp(self.low, self.high)


def scale_to_action_range(policy: ActorCriticPolicy, noise: float | None) -> None:
    """Make network outputs of -1 and 1 the ends of a Box action space, and set the noise, if given, in those units."""
    scaling, space = scaling_of(policy), policy.action_space
    if not (scaling.has_gaussian_head and isinstance(space, spaces.Box)):
        return
    center, radius = action_range(space)
    scaling.action_center.copy_(th.as_tensor(center))
    scaling.action_radius.copy_(th.as_tensor(radius))
    if noise is not None:
        policy.log_std.data.copy_((noise * scaling.action_radius).log())
    elif (noise := float(np.exp(policy.log_std_init))) < FAINT_NOISE * radius.max() and radius.max() > 1:
        warnings.warn(
            f"log_std_init={policy.log_std_init} is in the actions' own units, as in SB3: a noise of {noise:.3g} on a range "
            f"of {2 * radius.max():.4g}, which hardly explores. Leave it out, to fit the noise to the range. If the "
            "bounds only stand for 'unbounded', pass scale_actions=False.",
            stacklevel=2,
        )
