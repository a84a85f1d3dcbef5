"""The search for sparse rewards: when the scout plays in the policy's place."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.critics import queries
from sb3_crpn.critics.action_value import ActionValueCritic
from sb3_crpn.critics.base import Data
from sb3_crpn.critics.q_network import QNetwork
from sb3_crpn.critics.sampling import MAX_NUMBERS
from sb3_crpn.exploration.evidence import evidence_per_step
from sb3_crpn.exploration.scout import Scout
from sb3_crpn.parts import Part, Settings
from sb3_crpn.policies.actor import Actor
from sb3_crpn.policies.scaling import ActionUnits, scaling_of
from sb3_crpn.policies.shapes import flat_size
from sb3_crpn.replay.persistence import persistence
from sb3_crpn.replay.ring import Rows
from sb3_crpn.replay.store import Store
from sb3_crpn.rollouts.noise import FREE, Holding

SCOUT_SHARE = 0.4  # of the steps
ENOUGH_EVIDENCE = 2500.0
ANY_STEP, EARLY_END = 1 / 64, 10.0  # what each counts for as evidence
JUDGED_STEPS = 512
LOOK_AHEAD = 4096  # steps, to which the first evidence is extrapolated
FIRST_TURN = 128  # steps that the scout is owed before it plays
MAX_TURN = 512  # steps of each environment
HELD_SHARE = 0.8  # of the steps in which draws may be held, the scout's included
MAX_HOLD = 64  # steps
HELD_SIZE = 1.5  # of half the action range


@dataclass
class Search(Part):
    """
    :param evidence: How much the rewards have said so far
    :param weight: From 0 to 1, how much search the task needs now
    :param owed: The steps that the scout has yet to play to have had its share
    :param scouting: Whether it is the scout's turn
    :param episodes: Those that each environment has begun in this turn, on average, and ``steps`` those that it has taken
    :param longest: The age of the oldest step of any episode
    """

    KIND = "search"

    evidence: float = 0.0
    weight: float = 0.0
    owed: float = 0.0
    scouting: bool = False
    episodes: float = 0.0
    steps: float = 0.0
    longest: int = 0

    def __post_init__(self) -> None:
        #: It is not saved, since it soon learns again from the replay
        self.scout: Scout | None = None

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """The scout starts afresh, since a failed update may have spoiled it."""
        super().load_state_dict(state_dict, strict)
        self.scout = None

    @property
    def share(self) -> float:
        """Of the steps, those that the scout plays or in which a draw is held."""
        return 1 - (1 - SCOUT_SHARE * self.weight) * (1 - (1 - FREE) * self._held_share)

    @property
    def _held_share(self) -> float:
        """It fades sooner than the scout's, since chance finds only what is near."""
        return HELD_SHARE * self.weight**3

    def holding(self, policy: ActorCriticPolicy, settings: Settings) -> Holding:
        """Independent draws of the noise cancel out, and so lead nowhere. A noise that the user has set is not exceeded."""
        free = scaling_of(policy).has_gaussian_head and settings.noise == "auto" and not settings.keeps_noise
        size = HELD_SIZE * ActionUnits.of(policy).radius.cpu().numpy() if free else None
        return Holding(self._held_share, MAX_HOLD, size)

    def fitting(self, actor: Actor) -> Scout | None:
        """The scout, unless parameters have been frozen or thawed since it was made."""
        return self.scout if self.scout and len(self.scout.theta) == sum(actor.sizes) else None

    def playing(self, actor: Actor) -> Scout | None:
        """The scout, if the next rollout is its own."""
        return self.fitting(actor) if self.scouting else None

    def update(self, data: Data, actor: Actor, critic: ActionValueCritic, n_envs: int, settings: Settings) -> None:
        """After the critic's."""
        assert data.replay is not None
        if self.evidence >= ENOUGH_EVIDENCE:
            return
        new = data.replay.at(data.replay.latest(len(data.steps)))
        self.evidence += self._new_evidence(data.replay, new, critic.network)
        if self.evidence >= ENOUGH_EVIDENCE:
            self.weight, self.scouting, self.scout = 0.0, False, None
            return
        # Or a task whose rewards are about to end the search would first be thrown about
        expected = self.evidence * max(LOOK_AHEAD / critic.experience, 1.0)
        self.weight = max(1 - expected / ENOUGH_EVIDENCE, 0.0) * persistence(data.replay) * (1 - critic.caution)
        scouted = len(data.steps) * bool(self.playing(actor))
        self.owed += SCOUT_SHARE * self.weight * len(data.steps) - scouted
        # A turn lasts for an episode, since one that is shared shows what neither player can do
        self.episodes += np.count_nonzero(new.times == 0) / n_envs
        self.steps += len(data.steps) / n_envs
        if self.episodes >= 1 or self.steps >= MAX_TURN:
            self.scouting, self.episodes, self.steps = self.owed >= FIRST_TURN, 0.0, 0.0
        if self.scouting:
            self.scout = self.fitting(actor) or Scout(actor, critic)
            self.scout.update(data, actor, settings)

    @th.no_grad()
    def _new_evidence(self, replay: Store, new: Rows, network: QNetwork) -> float:
        """An episode that ends before its time says something too, as far as that changes its return."""
        self.longest = max(self.longest, int(new.times.max()))
        rows = replay.at(replay.latest(max(min(JUDGED_STEPS, MAX_NUMBERS // flat_size(network.space)), 2)))
        points = network.points(queries.prepared(network, rows.obs))
        sizes = np.maximum(np.abs(new.rewards), abs(rows.rewards.mean()))
        early_ends = float(sizes[new.terminated & (new.times < self.longest)].sum() / (sizes.max() or np.inf))
        return len(sizes) * (ANY_STEP + evidence_per_step(rows, points, replay.action_space)) + EARLY_END * early_ends
