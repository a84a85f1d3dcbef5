"""What a critic does."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.actions.base import LocalModel
from sb3_crpn.parts import Recipe, Settings
from sb3_crpn.policies.actor import Actor
from sb3_crpn.replay.store import Store
from sb3_crpn.replay.views.hindsight import Hindsight
from sb3_crpn.rollouts.batch import Batch
from sb3_crpn.rollouts.normalization import Normalization
from sb3_crpn.rollouts.rollout import Buffer, Rollout


class Data(NamedTuple):
    """
    What an update learns from: a rollout, or else a replay.

    :param steps: The new ones, as the policy sees them. The size of the update is measured on them.
    :param logged: Where nothing was played, the ids of the replay's steps that stand in for new ones
    :param searching: From 0 to 1, how far a search has taken the policy's place, so that old steps count as much as new ones
    """

    steps: Batch
    normalization: Normalization
    rollout: Rollout | None = None
    replay: Store | None = None
    hindsight: Hindsight | None = None
    logged: np.ndarray | None = None
    searching: float = 0.0


@dataclass(frozen=True)
class CriticReport:
    """Each number is logged under its name."""

    learning_rate: float | None = None
    value_loss: float | None = None
    explained_variance: float | None = None


@dataclass(frozen=True)
class Signal:
    """
    A critic's model of the cost near the policy, and how far it can be trusted.

    :param steps: Where the policy is to be differentiated, with a weight for each step unless there is a ``local`` model
    :param spread: The advantages' standard deviation, or 0 where it says nothing about how far the task is solved
    :param kl_limit: Infinite if alpha is fixed
    :param recent: Observations from where the policy now plays, for its statistics to keep to
    :param min_noise: What the noise of each amount is raised to after the step, as a share of half its range
    """

    steps: Batch
    spread: float
    kl_limit: float = math.inf
    report: CriticReport | None = None
    local: LocalModel | None = None
    recent: Any = None
    min_noise: th.Tensor | None = None


class Critic(Protocol):
    """A ``Part`` that judges steps."""

    KEEPS_REPLAY: ClassVar[bool]

    @staticmethod
    def recipe(policy: ActorCriticPolicy, settings: dict[str, Any]) -> Recipe:
        """Its defaults for this task. ``settings`` are the model's, with "auto" or None for those left to it."""

    @classmethod
    def build(cls, policy: ActorCriticPolicy, recipe: Recipe) -> "Critic":
        """One that has learned nothing."""

    def advantages(self, buffer: Buffer, policy: ActorCriticPolicy, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
        """Values and advantages in time order, which fill the buffer for callbacks to see. No state changes."""

    def update(self, data: Data, actor: Actor, settings: Settings) -> Signal:
        """Learn from the data."""
