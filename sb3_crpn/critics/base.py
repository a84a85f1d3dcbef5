"""What a critic does."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.actions.base import LocalModel
from sb3_crpn.exploration import Exploration
from sb3_crpn.parts import Recipe, Settings
from sb3_crpn.policies.actor import Actor
from sb3_crpn.replay.hindsight import Hindsight
from sb3_crpn.replay.store import Store
from sb3_crpn.rollouts.batch import Batch
from sb3_crpn.rollouts.normalization import Normalization
from sb3_crpn.rollouts.rollout import Buffer, Rollout
from sb3_crpn.schedule import UpdateSchedule


class Data(NamedTuple):
    """What an update learns from. The replay holds the rollout's steps already."""

    rollout: Rollout
    replay: Store | None
    normalization: Normalization
    hindsight: Hindsight | None = None


@dataclass(frozen=True)
class CriticFit:
    """
    The two numbers are logged under their names.

    :param revision: What the fit adds to each of the rollout's advantages, if anything
    """

    value_loss: float | None = None
    explained_variance: float | None = None
    revision: np.ndarray | None = None


@dataclass(frozen=True)
class Signal:
    """
    A critic's model of the cost near the policy.

    :param steps: Where the policy is to be differentiated, with a weight for each step unless there is a ``local`` model
    :param spread: The advantages' standard deviation, or 0 where it says nothing about how far the task is solved
    :param noise_cost: What the exploration noise takes from a state's value, where that is measured
    """

    steps: Batch
    spread: float
    local: LocalModel | None = None
    noise_cost: float | None = None


class Critic(Protocol):
    """A ``Part`` that judges steps. An update calls the last four methods in order, and only two of them change its state."""

    KEEPS_REPLAY: ClassVar[bool]

    @staticmethod
    def recipe(policy: ActorCriticPolicy, settings: dict[str, Any]) -> Recipe:
        """Its defaults for this task. ``settings`` are the model's, with "auto" or None for those left to it."""

    @classmethod
    def build(cls, policy: ActorCriticPolicy, recipe: Recipe) -> "Critic":
        """One that has learned nothing."""

    def advantages(self, buffer: Buffer, policy: ActorCriticPolicy, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
        """Values and advantages in time order, which fill the buffer for callbacks to see. No state changes."""

    def observe(self, data: Data, actor: Actor, settings: Settings) -> None:
        """Bring its statistics up to date."""

    def schedule(self, data: Data, actor: Actor, settings: Settings) -> UpdateSchedule:
        """For this update."""

    def fit(self, data: Data, actor: Actor, schedule: UpdateSchedule, settings: Settings) -> CriticFit:
        """Train its networks."""

    def local_model(self, data: Data, actor: Actor, fit: CriticFit, exploration: Exploration, settings: Settings) -> Signal:
        """Of the cost."""
