"""Warnings about a run that cannot learn as it is set up, or has gone wrong. Each is given once."""

import warnings
from collections import Counter

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.algorithms.progress import Progress
from sb3_crpn.algorithms.statistics import Statistics
from sb3_crpn.policies.scaling import ActionUnits, scaling_of
from sb3_crpn.replay.store import Store
from sb3_crpn.rollouts.rollout import Rollout

FLAT_UPDATES = 10
CLIPPED_UPDATES, CLIPPED_SHARE = 3, 0.9
COLLAPSED_NOISE = 0.01  # as a share of half the action range
USED_SHARE = 0.5


class Adviser:
    def __init__(self) -> None:
        self.progress = Progress()
        self._given: set[str] = set()
        self._streaks: Counter[str] = Counter()
        self._rewards: set[float] = set()
        self._lengths: set[float] = set()

    def _warn(self, topic: str, applies: bool, patience: int, message: str) -> None:
        self._streaks[topic] = (self._streaks[topic] + 1) * applies
        if self._streaks[topic] >= patience and topic not in self._given:
            self._given.add(topic)
            warnings.warn(message, stacklevel=4)

    def _is_flat(self, rollout: Rollout) -> bool:
        """A constant reward teaches something, as in CartPole, once episodes end at different ages."""
        ends = np.append(rollout.steps.starts[1:], True)
        ends[rollout.cut_offs.places] = False
        for seen, values in [(self._rewards, rollout.rewards), (self._lengths, rollout.ages[ends])]:
            if len(seen) < 2:
                seen.update(np.unique(values)[:2].tolist())
        return not rollout.rewards.any() or (len(self._rewards) < 2 and len(self._lengths) < 2)

    def after_update(self, rollout: Rollout, replay: Store | None, statistics: Statistics, policy: ActorCriticPolicy) -> None:
        self._warn(
            "flat",
            self._is_flat(rollout)
            and not (replay and replay.summary().reward_variance > 1e-20 * replay.summary().mean_reward ** 2),
            FLAT_UPDATES,
            f"No reward has varied for {FLAT_UPDATES} updates, so there is nothing to learn from. Shape the reward, "
            "start some episodes nearer the goal, or explore more (a larger ent_coef or log_std_init).",
        )
        self._warn(
            "clipped",
            (statistics.clipped_action_share or 0.0) > CLIPPED_SHARE,
            CLIPPED_UPDATES,
            "Nearly all actions are clipped to the action space's bounds. Unless the best actions lie on the bounds, lower "
            "log_std_init or ent_coef, keep scale_actions=True, or widen the bounds.",
        )
        self._warn(
            "collapsed",
            replay is None  # with one, the noise follows the critic, and widens again when it should
            and scaling_of(policy).has_gaussian_head
            and bool((policy.log_std.exp() < COLLAPSED_NOISE * ActionUnits.of(policy).radius).all()),
            1,
            "The action noise has collapsed to a tiny share of the action range, so the policy has stopped exploring. "
            "If the return is not yet good, raise ent_coef (try 0.01 to 0.1) or lower target_kl.",
        )

    def after_episodes(self, rollout: Rollout, reward_unit: float, succeeds: bool) -> None:
        """
        :param reward_unit: What a reward of 1 in the rollout is in the environment
        :param succeeds: Whether the environment has lately reported ``is_success``
        """
        n_windows = len(self.progress.windows)
        self.progress.add(rollout, reward_unit)
        if len(self.progress.windows) == n_windows:
            return
        self._warn(
            "quits",
            not succeeds and self.progress.quits(),
            1,
            "The policy has learned to end its episodes early, since living costs more than ending. If that end is a "
            "failure, add a constant to the rewards so that living pays, or give the failure a penalty that is larger than "
            "the rest of the episode would cost. If it is a time limit, report it as truncated.",
        )
        self._warn(
            "fallen",
            self.progress.has_fallen(),
            1,
            "The training return has been far under its earlier level for a long time. Unless the task has changed, the "
            "steps may be too large, or the observation may hide part of the state. Go back to the best checkpoint "
            "(EvalCallback keeps one), and lower target_kl or pass memory=True.",
        )

    def after_rollout(self, used: int, simulated: int, n_envs: int) -> None:
        self._warn(
            "waste",
            n_envs > 1 and used < USED_SHARE * simulated,
            1,
            f"Only {used / max(simulated, 1):.0%} of the simulated steps reach an update: environments that are done with "
            "their n_episodes step on with the others. Use at most one environment for five episodes, or a RayVecEnv with "
            "act_in_workers=True, or n_steps.",
        )
