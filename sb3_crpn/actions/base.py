"""What the action-value critic and its estimator need to know about a kind of action."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.actions.noise import NewtonNoise
from sb3_crpn.parts import Settings

#: Values are those of the policy with this share of its noise, Gaussian or Gumbel, since the one that is deployed has none
TEMPERATURE = 0.3


class Outputs(Protocol):
    """The critic at n states. Its values are of order 1 where the policy now plays."""

    def __call__(self, actions: th.Tensor) -> th.Tensor:
        """From encoded actions (n, n_inputs) to the value head's outputs, (n, n_outputs)."""

    def heads(self, actions: th.Tensor, *names: str) -> dict[str, th.Tensor]:
        """The outputs of those heads."""

    def given(self, amounts: th.Tensor) -> "Outputs":
        """With the first of the action's inputs fixed."""

    def with_each_swapped(self, chosen: th.Tensor, owners: th.Tensor) -> th.Tensor:
        """
        For one-hot choices: the mean of each action's columns, with one logit swapped in: (n, logits).

        :param chosen: (n, choices): the logits of the actions
        :param owners: Each logit's choice
        """

    def expanded(self, outputs: th.Tensor) -> th.Tensor:
        """From the mean of an action's columns, which is compressed far from 0, to its standardized value."""


class Exploring(NamedTuple):
    """
    What decides how much the policy explores.

    :param experience: The steps that the critic has been shown
    :param error: The critic's standardized error on new steps, as a deviation
    :param width: From 0 to 1, how wide the noise is to be at least, and over how much of it values are averaged
    """

    experience: int
    error: float
    width: float
    noise: NewtonNoise


class Imitation(NamedTuple):
    """
    A pull towards the replay's own actions, away from which the critic's values are guesses.

    :param weight: From 0 to 1
    :param offline: Whether nothing is being played, so that the noise is free to follow the actions' scatter
    """

    actions: th.Tensor
    weight: float
    offline: bool


class LocalModel(NamedTuple):
    """
    Each state's cost, to second order in the policy's outputs there.

    :param outputs: (n, ...), with their graph back to the policy's parameters
    :param slopes: The cost's derivative in them, of the same shape
    :param curvature: From a change of the outputs to the change of the slopes
    :param scale: The factor of ``-Q`` in the cost, (n, 1)
    """

    outputs: th.Tensor
    slopes: th.Tensor
    curvature: Callable[[th.Tensor], th.Tensor]
    scale: th.Tensor


class ActionModel(Protocol):
    """It has no state, and is built for each update. A ``distribution`` is the policy's at n states, as torch objects."""

    #: The widths that an action adds to the network's input, and of the value head
    n_inputs: int
    n_outputs: int
    #: The names of the other heads that serve this kind of action
    heads: tuple[str, ...]

    def __init__(self, policy: ActorCriticPolicy): ...

    @staticmethod
    def serves(policy: ActorCriticPolicy) -> bool:
        """Whether the policy's actions and distribution are of this kind."""

    def encode(self, actions: th.Tensor) -> th.Tensor:
        """The replay's actions as the network's inputs, (n, n_inputs)."""

    def columns(self, actions: th.Tensor) -> th.Tensor:
        """The value head's outputs whose mean is each action's value, (n, some)."""

    def draw(self, distribution: Any, rng: np.random.Generator) -> th.Tensor:
        """An action at each state, as the policy evaluates them."""

    def state_values(self, outputs: Outputs, distribution: Any, rng: np.random.Generator) -> dict[str, th.Tensor]:
        """Each state's standardized value under the policy at its ``TEMPERATURE``, (n,), by each head that has a discount."""

    def corrections(self, distribution: Any, actions: th.Tensor) -> th.Tensor:
        """How far a return may run on through each past action, as a factor of lambda, (n,)."""

    def listed_values(self, outputs: Outputs, distribution: Any) -> th.Tensor:
        """A standardized value for each entry of a mask, (n, logits). A ``ValueError`` if actions cannot be listed."""

    def local_model(
        self, outputs: Outputs, distribution: Any, exploring: Exploring, settings: Settings, imitation: Imitation | None = None
    ) -> LocalModel:
        """The cost of the policy's outputs."""
