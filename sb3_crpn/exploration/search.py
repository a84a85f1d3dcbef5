"""The search for sparse rewards: a bonus for rare states, and wide noise that lasts."""

import math
from dataclasses import dataclass

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_crpn.parts import Part
from sb3_crpn.policies.shapes import flat_size, part, parts_of
from sb3_crpn.replay.store import Store, Summary
from sb3_crpn.rollouts.noise import Holding

BONUS = 2.0  # in units of what a step typically gains
HALVING_CHANGES = 200  # of the reward
MIN_WEIGHT = 0.02  # less counts as none
LONG_EPISODE = 1000
TINY_UNIT = 1e-6  # while all rewards are 0. Any would do, and this leaves nothing behind to outweigh the first real one.
WIDE_STEPS = 4096  # beyond these, the wide noise of the start fades
MAX_HOLD = 16  # steps
BANDWIDTH = 0.05  # of the mean squared distance between states
MAX_SAMPLED_NUMBERS = 2**16


@dataclass
class Search(Part):
    """
    :param n_changes: How often the reward has changed from one step to the next, beyond a cost of effort
    :param need: From 1 to 0, and never back: how little the rewards have said so far
    :param weight: The need, as far as the critic has warmed up. A task that needs no search shows that before it starts.
    """

    KIND = "search"

    n_changes: float = 0.0
    need: float = 1.0
    weight: float = 0.0

    def after(self, replay: Store, new: np.ndarray, warm_up: float) -> "Search":
        """``new`` are the ids of the steps since the last call."""
        if not self.need:
            return self
        steps, n_changes = replay.summary(), self.n_changes + _count_changes(replay, new)
        # Where episodes both end and pay, their lengths say enough, and a search only ends them early
        informative_ends = (1 - math.exp(-LONG_EPISODE * steps.termination_rate)) * (1 - math.exp(-steps.n_rewards / MAX_HOLD))
        need = min(self.need, (1 - informative_ends) / (1 + (n_changes / HALVING_CHANGES) ** 2))
        need *= need > MIN_WEIGHT
        return Search(n_changes, need, need * warm_up)

    def width(self, replay: Store, experience: int) -> float:
        """
        From 0 to 1, how wide the noise should be. Besides a search, it starts wide where a step leaves no trace in the state:
        it does no harm there, and finds the higher of two peaks.
        """
        early = min(WIDE_STEPS / experience, 1.0) ** 4
        return max(self.weight, early * (1 - _persistence(replay)) if early > MIN_WEIGHT else 0.0)

    def bonus(self, steps: Summary, largest_reward: float) -> float:
        """For a novelty of 1. Its unit is about the rewards' mean distance from their mean."""
        if steps.reward_variance <= (1e-6 * steps.mean_reward) ** 2:
            return BONUS * self.weight * (abs(steps.mean_reward) / 100 or TINY_UNIT)
        return BONUS * self.weight * steps.reward_variance / max(largest_reward, steps.reward_variance**0.5)

    def holding(self, replay: Store) -> Holding:
        """
        Where a step changes little, independent noise cancels out and finds nothing. Where it changes much, noise that
        lasts only throws the agent about.
        """
        if not self.weight or replay.size() < 2:
            return Holding()
        return Holding(round(self.weight * _persistence(replay), 2), MAX_HOLD)


def novelty(points: th.Tensor, references: th.Tensor) -> th.Tensor:
    """Minus the logarithm of the references' density at each of the (n, width) points, standardized: (n,)."""
    points, references = points - references.mean(0), references - references.mean(0)
    squares = th.addmm(references.square().sum(1), points, references.T, alpha=-2).add_(points.square().sum(1, keepdim=True))
    rarity = squares.mul_(-1 / (BANDWIDTH * squares.mean() + 1e-30)).clamp_(min=-60).logsumexp(1).neg_()
    return ((rarity - rarity.mean()) / (rarity.std() + 1e-3)).clamp_(max=4)


def _count_changes(replay: Store, ids: np.ndarray) -> int:
    """From the step before, in what a quadratic cost of the action leaves unexplained."""
    rows = replay.at(ids)
    rewards = left = rows.rewards - np.median(rows.rewards).astype(float)
    if isinstance(replay.action_space, spaces.Box) and len(ids) > 4 * rows.actions.shape[1] + 8:
        actions = (rows.actions - rows.actions.mean(0)) / (rows.actions.std(0, dtype=float) + 1e-30)
        terms = np.column_stack([np.ones(len(ids)), actions, actions**2])
        usual = np.abs(rewards) <= np.quantile(np.abs(rewards), 0.9)
        left = rewards - terms @ np.linalg.lstsq(terms[usual], rewards[usual], rcond=None)[0]
    following = ids.searchsorted(replay.following(ids)).clip(max=len(ids) - 1)
    following = np.where(ids[following] == replay.following(ids), following, np.arange(len(ids)) - 1)
    changes = np.minimum(*(np.abs(each[following] - each) for each in (rewards, left)))
    return int(np.sum(changes > 1e-3 * np.abs(rewards).mean() + 1e-6 * np.abs(rows.rewards)))


def _persistence(replay: Store) -> float:
    """
    From 0 to 1, how much of a state lasts into the next step. It rises with the largest correlation of a Box's feature with
    its next value, from 0.4 to 0.6. Other observations count as lasting, and nothing lasts beyond a termination.
    """
    ids = replay.latest(1024)
    ids = ids[:: 1 + len(ids) * flat_size(replay.observation_space) // MAX_SAMPLED_NUMBERS]
    pairs, correlations = replay.observations(np.append(ids, replay.following(ids))), [np.zeros(0)]
    for key, space in parts_of(replay.observation_space).items():
        if isinstance(space, spaces.Box):
            features = part(pairs, key).reshape(2 * len(ids), -1)
            features = features[:, features.min(0) < features.max(0)].astype(float)
            correlations.append(1 - np.square(features[len(ids) :] - features[: len(ids)]).mean(0) / (2 * features.var(0)))
    found = np.concatenate(correlations)
    correlation = (found.max() if len(found) else 1.0) * (1 - replay.outcomes(ids)[1].mean())
    return min(max(5 * float(correlation) - 2, 0.0), 1.0)
