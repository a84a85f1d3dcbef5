"""What a critic does."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.critics.replay import Replay
from sb3_crpn.parts import Recipe, Settings
from sb3_crpn.policies.actor import Actor
from sb3_crpn.rollouts.batch import Batch
from sb3_crpn.rollouts.rollout import Buffer, Rollout


@dataclass(frozen=True)
class CriticFit:
    """Each field is logged under its name."""

    learning_rate: float
    value_loss: float
    explained_variance: float


@dataclass(frozen=True)
class Signal:
    """
    A critic's verdict on a rollout.

    :param steps: Where the policy is to be differentiated, with a weight for each step
    :param spread: The advantages' standard deviation, or 0 where it says nothing about how far the task is solved
    :param kl_share: The share of the KL limit that the critic is good for
    :param max_kl: The divergence beyond which it says nothing, whatever the limit
    :param keeps_units: Whether the policy's observation units must stay, since it was trained in them before the critic was
    """

    steps: Batch
    spread: float
    fit: CriticFit | None = None
    kl_share: float = 1.0
    max_kl: float = float("inf")
    keeps_units: bool = False


class Critic(Protocol):
    """A ``Part`` that judges steps."""

    KEEPS_REPLAY: ClassVar[bool]

    @staticmethod
    def recipe(policy: ActorCriticPolicy, given: dict[str, Any]) -> Recipe:
        """Its defaults for this task. ``given`` are the model's settings, with "auto" or None for those left to it."""

    @classmethod
    def build(cls, policy: ActorCriticPolicy, recipe: Recipe) -> "Critic":
        """One that has learned nothing."""

    def advantages(self, buffer: Buffer, policy: ActorCriticPolicy, now: Settings) -> tuple[np.ndarray, np.ndarray]:
        """Values and advantages in time order, which fill the buffer for callbacks to see. No state changes."""

    def assess(self, rollout: Rollout, replay: Replay | None, actor: Actor, now: Settings) -> Signal:
        """Learn from the rollout, and judge it."""
