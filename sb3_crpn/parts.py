"""What the stages of an update have in common: the recipe and the settings that they are handed, and how they keep state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import numpy as np
import torch as th

from sb3_crpn.solvers import CubicSolver


@dataclass(frozen=True)
class Recipe:
    """
    What a model's arguments and its task came to mean. It is resolved once, and saved as JSON.

    :param critic: A key of ``recipes.CRITICS``
    :param defaults: What "auto" and None stand for, by the argument's name
    :param batch_steps: For each update, from all environments together, as long as each takes ``min_steps``
    :param initial_noise: A new Gaussian policy's standard deviation, as a share of half the action range
    :param action_model: For the action-value critic: a key of ``ACTION_MODELS``
    :param critic_layers: The widths of its hidden layers
    :param critic_extractor: Whether it has a copy of the policy's features extractor
    """

    critic: str
    defaults: Mapping[str, Any] = field(default_factory=dict)
    batch_steps: int = 1024
    min_steps: int = 16
    initial_noise: float = 0.5
    action_model: str | None = None
    critic_layers: Sequence[int] = ()
    critic_extractor: bool = False


@dataclass(frozen=True)
class Settings:
    """The algorithm's arguments as they stand for one update, schedules evaluated. The defaults are for those it lacks."""

    rng: np.random.Generator
    gamma: float
    learning_rate: float
    ent_coef: float = 0.0
    noise: float | str = "auto"
    #: Whether the user has set the first noise, which is then not exceeded
    keeps_noise: bool = False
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
    #: Whether each Hessian-vector product takes passes through a network for images
    costly_products: bool = False
    max_products: int = 1
    epsilon: float | None = None


@dataclass
class Part:
    """
    A stage of the update. Its dataclass fields are what it hands to the next update, and are saved with the model:
    numbers, tensors, lists or dictionaries of those, and anything with a ``state_dict``. The fields' names and
    ``KIND`` are part of the format.
    """

    KIND: ClassVar[str]

    @property
    def kind(self) -> str:
        """Parts of one kind can take each other's state."""
        return self.KIND

    def state_dict(self) -> dict[str, Any]:
        values = {"kind": self.kind} | {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value.state_dict() if hasattr(value, "state_dict") else value for name, value in values.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """The state of another kind of part is passed over, as when a model is loaded with another ``norm``."""
        if state_dict.get("kind", self.kind) != self.kind:
            return
        names = [each.name for each in fields(self)]
        if strict and (odd := {"kind", *names} ^ state_dict.keys()):
            raise RuntimeError(
                f"The stored state of {self.kind!r} lacks or has unknown entries: {sorted(odd)}. The file is damaged, or "
                "from another release. To take only what fits, use set_parameters(path, exact_match=False)."
            )
        for name in filter(state_dict.__contains__, names):
            if hasattr(getattr(self, name), "load_state_dict"):
                getattr(self, name).load_state_dict(state_dict[name], strict)
            else:
                setattr(self, name, state_dict[name])


def stored_or(stored: th.Tensor | None, default: th.Tensor) -> th.Tensor:
    """``stored``, unless it lacks the shape of ``default``: parameters may have been frozen or thawed since."""
    return default if stored is None or stored.shape != default.shape else stored.to(default)


def moving_average(stored: th.Tensor | None, value: th.Tensor, decay: float) -> th.Tensor:
    """An exponential one, with ``value`` folded in."""
    return value.lerp(stored_or(stored, default=value), decay)
