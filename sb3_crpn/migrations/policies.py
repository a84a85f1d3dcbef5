"""Opening older policies: state dicts, and modules that were pickled whole. The classes that they name take these hooks."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch as th
from gymnasium import spaces
from torch import nn

from sb3_crpn.migrations import format_1, format_2, format_3

Class = TypeVar("Class", bound=type[nn.Module])


def scaling_state(state: dict[str, th.Tensor], value_size: float) -> dict[str, th.Tensor]:
    """``value_size`` is the largest weight of the stored value head."""
    if format_1.is_scaling_state(state):
        state = format_1.scaling_state(state, value_size)
    return format_3.scaling_state(format_2.scaling_state(state))


def opens_older_standardizers(cls: Class) -> Class:
    def load(self: nn.Module, state: dict[str, Any], prefix: str, *others: Any) -> None:
        format_2.standardizer_state(state, prefix)
        nn.Module._load_from_state_dict(self, state, prefix, *others)

    def unpickle(self: nn.Module, state: dict[str, Any]) -> None:
        format_2.standardizer_state(state["_buffers"])
        nn.Module.__setstate__(self, state)

    cls._load_from_state_dict, cls.__setstate__ = load, unpickle  # type: ignore[assignment, method-assign]
    return cls


def opens_older_boards(cls: Class) -> Class:
    """Up to format 4, bytes had no second set of channels. Those join with weights of zero."""

    def load(self: Any, state: dict[str, Any], prefix: str, *others: Any) -> None:
        weight = state.get(key := f"{prefix}convolution.weight")
        if weight is not None and 2 * weight.shape[1] == self.convolution.in_channels == 2 * self.shape[0]:
            state[key] = th.cat([weight, 0 * weight], 1)
        nn.Module._load_from_state_dict(self, state, prefix, *others)

    cls._load_from_state_dict = load  # type: ignore[assignment, method-assign]
    return cls


def opens_older_scalings(standardizers: type[nn.Module], moments: type[nn.Module]) -> Callable[[Class], Class]:
    """Format 1 had other submodules, in place of these two, and called three methods as hooks of the policy's layers."""

    def unpickle(self: Any, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        if "keys" in state:
            stored = format_1.scaling_state(self.state_dict(), value_mark=-1.0)
            boxes = [spaces.Box(0, 1, tuple(each.mean.shape)) for each in self.observations]
            keys = vars(self).pop("keys")
            self.observations = standardizers(boxes[0] if keys == [None] else spaces.Dict(list(zip(keys, boxes, strict=True))))
            self.values = moments(())
            self.register_buffer("birthmarks", th.zeros(2))
            self.to(self.action_radius.device).load_state_dict(stored)
        self._buffers = format_3.scaling_state(format_2.scaling_state(self._buffers))

    def _standardize(self: Any, _module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self.observations(*inputs),)

    def _to_reward_units(self: Any, _module: nn.Module, _inputs: Any, output: th.Tensor) -> th.Tensor:
        return self.to_reward_units(output)

    def _to_action_units(self: Any, _module: nn.Module, _inputs: Any, output: th.Tensor) -> th.Tensor:
        return self.to_action_units(output)

    def decorate(cls: Class) -> Class:
        cls.__setstate__ = unpickle  # type: ignore[method-assign]
        for hook in (_standardize, _to_reward_units, _to_action_units):
            setattr(cls, hook.__name__, hook)
        return cls

    return decorate
