"""What the action-value critic and its estimator need to know about a kind of action."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.parts import Recipe, Settings

#: The critic at some states: from encoded actions (n, n_inputs) to its outputs (n, n_outputs), which are of order 1
Outputs = Callable[[th.Tensor], th.Tensor]


class LocalModel(NamedTuple):
    """
    Each state's cost, to second order in the policy's outputs there.

    :param outputs: (n, ...), with their graph back to the policy's parameters
    :param slopes: The cost's derivative in them, of the same shape
    :param curvature: From a change of the outputs to the change of the slopes
    :param damping: For the Fisher matrix's eigenvalues
    :param noise_cost: What the exploration noise costs, where that is measured
    """

    outputs: th.Tensor
    slopes: th.Tensor
    curvature: Callable[[th.Tensor], th.Tensor]
    damping: float
    noise_cost: float | None = None


class ActionModel(Protocol):
    """A ``Part`` of the action-value critic. A ``distribution`` is the policy's at n states, as torch objects."""

    #: Its share of the critic's recipe
    RECIPE: ClassVar[Recipe]
    #: The widths that an action adds to the network's input, and of the network's output
    n_inputs: int
    n_outputs: int

    @staticmethod
    def serves(policy: ActorCriticPolicy) -> bool:
        """Whether the policy's actions and distribution are of this kind."""

    @classmethod
    def build(cls, policy: ActorCriticPolicy) -> "ActionModel":
        """One with no history."""

    @property
    def kind(self) -> str:
        """Its key in ``ACTION_MODELS``."""

    def follow(self, policy: ActorCriticPolicy) -> None:
        """Called before each update, since the policy's units may have changed."""

    def encode(self, actions: th.Tensor) -> th.Tensor:
        """The replay's actions as the network's inputs, (n, n_inputs)."""

    def predictions(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """A column of the actions' values and, if the model wants one fitted, a second of the states' values."""

    def draw(self, distribution: Any, rng: np.random.Generator) -> th.Tensor:
        """An action at each state, as the policy evaluates them."""

    def expected_value(self, outputs: Outputs, distribution: Any, known: th.Tensor, rng: np.random.Generator) -> th.Tensor:
        """Each state's value under the policy, (n,). ``known`` is false where the mask was not recorded."""

    def traces(self, distribution: Any, actions: th.Tensor) -> th.Tensor:
        """How far a return may run on through each of these past actions, as a factor of lambda, (n,)."""

    def local_model(self, outputs: Outputs, distribution: Any, experience: int, trust: float, now: Settings) -> LocalModel:
        """
        This also steers the exploration.

        :param experience: The number of steps that the critic has been shown
        :param trust: The share of the KL limit that it is good for
        """
