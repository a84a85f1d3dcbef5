"""How much to explore: a Gaussian policy's noise, what choices may cost, how long a draw lasts, and the pay for novelty."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.parts import Part, Settings
from sb3_crpn.policies.actor import Actor
from sb3_crpn.policies.scaling import ActionUnits, scaling_of
from sb3_crpn.policies.shapes import flat_size, part, parts_of
from sb3_crpn.replay.store import Store, Summary
from sb3_crpn.rollouts.batch import Batch
from sb3_crpn.rollouts.noise import Holding
from sb3_crpn.rollouts.rollout import Rollout

SEARCH_STEPS = 4096  # beyond these, the wide search of the start fades

# Noise is a share of half the action range
INITIAL_NOISE = 0.3
SEARCH_LENGTH = 0.7  # of the noise, as a vector
MAX_NOISE = 0.5
MIN_NOISE = 1e-3
NOISE_TIMES_COST = 0.48  # the target is this over the noise's cost
COST_DECAY = 0.9
MIN_SMOOTHING = 0.3

# What trying each value of a choice may cost, as a share of what uniform play would
FIRST_REGRET = 0.05
LAST_REGRET = 0.01

NOVELTY = 2.0  # in units of what a step typically gains
VARIETY = 200  # changes of the reward, which halve it
MIN_SPARSITY = 0.02  # less counts as none
LEAD = 0.8  # of the short horizon, while rewards say nothing

MAX_HOLD = 16  # steps
MAX_SAMPLED_NUMBERS = 2**16


class Targets(NamedTuple):
    """
    What the policy's cost allows for.

    :param log_std: The noise to move towards, in the actions' units of order 1, or None to leave it alone
    :param smoothing: The share of the noise over which the mean's value is averaged
    :param regret: What trying each value of a choice may cost, as a share of what uniform play would
    :param lead: From 0 to under 1, how far a short horizon's slope may turn the whole one's
    :param visits: (n, logits): how often each value has been chosen in each state
    """

    log_std: th.Tensor | None
    smoothing: float
    regret: float
    lead: float = 0.0
    visits: th.Tensor | None = None


def initial_noise(n_dimensions: int) -> float:
    return min(max(INITIAL_NOISE, SEARCH_LENGTH / math.sqrt(n_dimensions)), MAX_NOISE)


def noise_floor(policy: ActorCriticPolicy) -> th.Tensor | None:
    """Of ``log_std``. A KL limit is relative to the noise, so steps of that size could shrink it without end."""
    if not scaling_of(policy).has_gaussian_head:
        return None
    return th.minimum(policy.log_std.detach(), (MIN_NOISE * ActionUnits.of(policy).radius).log())


@dataclass
class Exploration(Part):
    """
    It steers a model with the action-value critic. With the others, the noise is learned like any parameter.

    :param max_log_std: Each dimension's largest noise
    :param noise_cost: A moving average of what the noise takes from a state's value, in units of the values' spread
    :param variety: About how often the reward has changed from one step to the next
    """

    KIND = "exploration"

    max_log_std: th.Tensor | None = None
    noise_cost: float = NOISE_TIMES_COST / INITIAL_NOISE
    variety: float = 0.0

    @th.no_grad()
    def start(self, actor: Actor, steps: Batch, respect: float) -> None:
        """The noise that a Gaussian policy starts with is its limit, as far as that is to be respected, from 0 to 1."""
        if self.max_log_std is None and isinstance(actor.policy.action_space, spaces.Box):
            scale = actor.distribution(steps[:64].obs, steps[:64].actions).scale / ActionUnits.of(actor.policy).radius
            self.max_log_std = (1 - respect) * math.log(SEARCH_LENGTH) + respect * scale.log().mean(0)

    def targets(self, experience: int, settings: Settings) -> Targets:
        """``experience`` is the number of steps that the critic has been shown."""
        searching = min(SEARCH_STEPS / max(experience, 1), 1.0)
        regret = max(FIRST_REGRET * min(2 * searching, 1.0), LAST_REGRET)
        smoothing = min(max(SEARCH_STEPS / 4 / max(experience, 1), MIN_SMOOTHING), 1.0)
        lead = LEAD * self._sparsity() ** 0.5
        if self.max_log_std is None or settings.noise != "auto":
            return Targets(None, smoothing, regret, lead)
        affordable = min(NOISE_TIMES_COST / max(self.noise_cost, 1e-6), MAX_NOISE)
        least = SEARCH_LENGTH / math.sqrt(len(self.max_log_std)) * searching**4
        return Targets(self.max_log_std.clamp(max=math.log(max(affordable, least, MIN_NOISE))), smoothing, regret, lead)

    def novelty(self, rollout: Rollout, replay: Store) -> float:
        """Count a rollout's changes of the reward, and give the bonus for novelty."""
        self.variety += _n_changes(rollout)
        share = _unsettled(replay.summary()) * self._sparsity()
        return NOVELTY * share if share > MIN_SPARSITY else 0.0

    def _sparsity(self) -> float:
        """From 1 to 0 for good, as rewards come to say something. So the aids to a search leave the optimum alone."""
        share = 1 / (1 + (self.variety / VARIETY) ** 2)
        return share if share > MIN_SPARSITY else 0.0

    def observe(self, noise_cost: float | None, warmth: float) -> float | None:
        """Gives the new average."""
        if noise_cost is None:
            return None
        self.noise_cost += (1 - COST_DECAY) * warmth * (noise_cost - self.noise_cost)
        return self.noise_cost

    @staticmethod
    def holding(replay: Store) -> Holding:
        """
        Where a step changes little, independent noise cancels out and finds nothing. Where it changes much, noise that
        lasts only throws the agent about. And once episodes both pay and end, such noise only ends them early.
        """
        if (steps := replay.summary()).size < 2:
            return Holding()
        smooth = min(max(5 * _correlation(replay) - 2, 0.0), 1.0)
        return Holding(round(smooth * _unsettled(steps), 2), MAX_HOLD)


def _n_changes(rollout: Rollout) -> float:
    """From one step to the next, or to nothing after a termination. Those far under the largest count for little."""
    rewards = rollout.rewards.astype(float)
    squares = np.square(np.roll(rewards, -1) * np.append(~rollout.steps.starts[1:], False) - rewards)
    squares[rollout.cut_offs.places] = 0
    return float(1 / np.square(squares / squares.sum()).sum()) if squares.any() else 0.0


def _unsettled(steps: Summary) -> float:
    """From 1 to 0, as episodes come both to end and to pay."""
    return 1 - steps.ending * (1 - math.exp(-steps.n_rewards / MAX_HOLD))


def _correlation(replay: Store) -> float:
    """Of recent observations with the next ones: the mean over the Box features that vary, or 1 if there is none."""
    ids = replay.latest(1024)
    ids = ids[:: 1 + len(ids) * flat_size(replay.observation_space) // MAX_SAMPLED_NUMBERS]
    pairs, correlations = replay.observations(np.append(ids, replay.following(ids))), [np.zeros(0)]
    for key, space in parts_of(replay.observation_space).items():
        if isinstance(space, spaces.Box) and len(ids):
            features = part(pairs, key).reshape(2 * len(ids), -1)
            features = features[:, features.min(0) < features.max(0)].astype(float)
            correlations.append(1 - np.square(features[len(ids) :] - features[: len(ids)]).mean(0) / (2 * features.var(0)))
    found = np.concatenate(correlations)
    return float(found.mean()) if len(found) else 1.0
