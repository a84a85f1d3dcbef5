"""
Putting a change of units into the ``forward`` of a module whose class is the user's. As in torch's ``parametrize``,
the module is given a subclass of its own class. Its attributes and the keys of its state dict stay as they were,
so weights carry over from PPO.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_crpn.policies.boards import FlatBoards

MAX_FACTOR_SIZE = 450  # a wider side of a layer has only the diagonal of its Kronecker factor


def full_precision(values: Any) -> Any:
    """Of what a layer under autocast has given."""
    return values.float() if getattr(values, "dtype", None) in (th.float16, th.bfloat16) else values


class _InUnits(nn.Module):
    change_units: Callable[[Any], Any]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, self.__getstate__()


class Standardized(_InUnits):
    """A features extractor that changes the units of its input."""

    def forward(self, observations: Any) -> Any:
        return full_precision(super().forward(self.change_units(observations)))


class Rescaled(_InUnits):
    """A head that changes the units of its output."""

    def forward(self, *inputs: Any) -> th.Tensor:
        return self.change_units(super().forward(*inputs))


@cache
def _subclass(kind: type, base: type) -> type:
    return type(kind.__name__ + base.__name__, (kind, base), {})


def _blank(kind: type, base: type) -> Any:
    return object.__new__(_subclass(kind, base))


def put_in_units(module: nn.Module, kind: type[_InUnits], change_units: Callable[[Any], Any]) -> None:
    """``change_units`` stays its owner's: it is not registered as a submodule."""
    module.__class__ = _subclass(kind, type(module))  # type: ignore[arg-type]
    vars(module)["change_units"] = change_units


def plain_class(module: nn.Module) -> type:
    """The class that ``module`` was built with."""
    return type(module).__bases__[1] if isinstance(module, _InUnits) else type(module)


def only_flattens(extractor: nn.Module) -> bool:
    """Whether a features extractor is a stock one that does nothing else to any part of an observation but a large image."""
    return plain_class(extractor) in (FlattenExtractor, CombinedExtractor, FlatBoards)


def last_linear(head: nn.Module) -> nn.Linear | None:
    """The layer, if ``head`` ends in one, whose weight and bias can absorb a change of its output's units."""
    layer = head[-1] if isinstance(head, nn.Sequential) and len(head) else head
    return layer if isinstance(layer, nn.Linear) and plain_class(layer) is nn.Linear and layer.bias is not None else None
