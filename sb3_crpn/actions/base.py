"""What the action-value critic and its estimator need to know about a kind of action."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.exploration import Targets
from sb3_crpn.parts import Recipe, Settings


class Outputs(Protocol):
    """The critic at n states. Its values are of order 1."""

    def __call__(self, actions: th.Tensor) -> th.Tensor:
        """From encoded actions (n, n_inputs) to its outputs (n, n_outputs), and then any short horizon's value."""

    def with_each_swapped(self, chosen: th.Tensor, owners: th.Tensor) -> th.Tensor:
        """
        For one-hot choices: each action's value with one logit swapped in, (n, logits).

        :param chosen: (n, choices): the logits of the actions
        :param owners: Each logit's choice
        """


class LocalModel(NamedTuple):
    """
    Each state's cost, to second order in the policy's outputs there.

    :param outputs: (n, ...), with their graph back to the policy's parameters
    :param slopes: The cost's derivative in them, of the same shape
    :param curvature: From a change of the outputs to the change of the slopes
    :param noise_cost: What one step's exploration noise costs, in units of the values' spread, where that is measured
    """

    outputs: th.Tensor
    slopes: th.Tensor
    curvature: Callable[[th.Tensor], th.Tensor]
    noise_cost: float | None = None


class ActionModel(Protocol):
    """It has no state, and is built for each update. A ``distribution`` is the policy's at n states, as torch objects."""

    #: The widths that an action adds to the network's input, and of the network's output
    n_inputs: int
    n_outputs: int

    def __init__(self, policy: ActorCriticPolicy): ...

    @staticmethod
    def serves(policy: ActorCriticPolicy) -> bool:
        """Whether the policy's actions and distribution are of this kind."""

    @staticmethod
    def recipe(policy: ActorCriticPolicy) -> Recipe:
        """Its share of the critic's."""

    def encode(self, actions: th.Tensor) -> th.Tensor:
        """The replay's actions as the network's inputs, (n, n_inputs)."""

    def columns(self, actions: th.Tensor) -> th.Tensor:
        """The outputs whose mean is each action's value, (n, some). If there are others, the last is the state's value."""

    def draw(self, distribution: Any, rng: np.random.Generator) -> th.Tensor:
        """An action at each state, as the policy evaluates them."""

    def state_values(
        self, outputs: Outputs, distribution: Any, actions: th.Tensor, ending: float, rng: np.random.Generator
    ) -> tuple[th.Tensor, th.Tensor]:
        """
        Each state's value under the policy, (n, horizons), the whole one first. And how far a return may run on through its
        past action, as a factor of lambda.

        :param ending: From 0 to 1, how far episodes end by termination
        """

    def max_kl(self, distribution: Any) -> float:
        """The divergence of the longest step for which a ``local_model`` holds."""

    def local_model(self, outputs: Outputs, distribution: Any, targets: Targets, settings: Settings) -> LocalModel:
        """The cost of the policy's outputs."""
