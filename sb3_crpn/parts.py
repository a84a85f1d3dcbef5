"""What the stages of an update have in common: the settings that they are handed, and how they keep their state."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch as th

from sb3_crpn.solvers import CubicSolver


@dataclass(frozen=True)
class Settings:
    """The algorithm's arguments as they stand for one update, schedules evaluated. The defaults are for those it lacks."""

    rng: np.random.Generator
    gamma: float
    learning_rate: float
    ent_coef: float = 0.0
    normalize_advantage: bool | str = False
    discount_from_start: bool = False
    normalize_observations: bool = False
    gae_lambda: float = 1.0
    n_critic_updates: int = 1
    batch_size: int = 1
    hessian: str | None = None
    hessian_trace: float = 1.0
    shrink_hessian: bool = False
    momentum: float = 0.0
    averaging: float = 0.0
    alpha: float = 1.0
    target_kl: float | None = None
    adaptive_kl: bool = False
    solver: str | CubicSolver = "auto"
    #: Whether observations hold images, which makes each Hessian-vector product dear
    images: bool = False
    #: Of the solver "auto": far below the gradient's sampling error, and within reach of float32 products
    tolerance: float = 1e-2
    max_products: int = 1
    epsilon: float | None = None


@dataclass
class Part:
    """
    A stage of the update. Its dataclass fields are what it hands to the next update, and are saved with the model:
    numbers, tensors, dictionaries of tensors, and anything with a ``state_dict``. A field's name is part of the format.
    """

    def state_dict(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value.state_dict() if hasattr(value, "state_dict") else value for name, value in values.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Take the entries that this part has a field for: the state may be that of a part of another kind."""
        for name in (field.name for field in fields(self) if field.name in state_dict):
            if hasattr(getattr(self, name), "load_state_dict"):
                getattr(self, name).load_state_dict(state_dict[name])
            else:
                setattr(self, name, state_dict[name])


def recalled(stored: th.Tensor | None, default: th.Tensor) -> th.Tensor:
    """``stored``, unless it lacks the shape of ``default``: parameters may have been frozen or thawed since."""
    return default if stored is None or stored.shape != default.shape else stored.to(default)


def averaged(stored: th.Tensor | None, value: th.Tensor, decay: float) -> th.Tensor:
    """An exponential moving average, with ``value`` folded in."""
    return value.lerp(recalled(stored, default=value), decay)
