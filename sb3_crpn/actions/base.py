"""What the action-value critic and its estimator need to know about a kind of action."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.parts import Recipe, Settings

#: The critic at some states: from encoded actions (n, n_inputs) to its outputs (n, n_outputs), which are of order 1
Outputs = Callable[[th.Tensor], th.Tensor]
#: Of Discrete observations: some states (n,), and the state (m,) and the action (m, dimensions) of each past step
Visits = tuple[np.ndarray, np.ndarray, np.ndarray]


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


class Experience(NamedTuple):
    """
    What stands behind the critic's outputs at some states.

    :param amount: The steps that it has been shown, as a multiple of those that warm it up
    :param trust: The share of the KL limit that it is good for
    :param episode_length: The replay's rows for each termination
    """

    amount: float
    trust: float
    visits: Visits | None = None
    episode_length: float = float("inf")


class ActionModel(Protocol):
    """A ``Part`` of the action-value critic. A ``distribution`` is the policy's at n states, as torch objects."""

    #: The widths that an action adds to the network's input, and of the network's output
    n_inputs: int
    n_outputs: int

    @staticmethod
    def serves(policy: ActorCriticPolicy) -> bool:
        """Whether the policy's actions and distribution are of this kind."""

    @staticmethod
    def recipe(policy: ActorCriticPolicy) -> Recipe:
        """Its share of the critic's."""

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

    def appraise(
        self, outputs: Outputs, distribution: Any, actions: th.Tensor, known: th.Tensor, can_end: bool, now: Settings
    ) -> tuple[th.Tensor, th.Tensor]:
        """
        Each state's value under the policy, and how far a return may run on through its past action, as a factor of lambda.

        :param known: False where the mask was not recorded
        :param can_end: Whether any episode in the replay terminates
        """

    def max_kl(self, distribution: Any) -> float:
        """The divergence of the longest step for which a ``local_model`` holds."""

    def local_model(self, outputs: Outputs, distribution: Any, experience: Experience, now: Settings) -> LocalModel:
        """This also steers the exploration."""
