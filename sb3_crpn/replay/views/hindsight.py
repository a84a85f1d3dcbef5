"""Hindsight (Andrychowicz et al., 2017): past steps, seen as if the goal had been a place that their episode came to."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from gymnasium import spaces

from sb3_crpn.policies.shapes import ACHIEVED, DESIRED, choice_sizes
from sb3_crpn.replay.goals import REMEDY, GoalEnv, Goals
from sb3_crpn.replay.infos import unpacked
from sb3_crpn.replay.store import Segments, Store

MAX_SHARE = 0.75
SEGMENT = 4  # steps that a return looks ahead: the actions that follow were meant for another goal
CANDIDATES = 3  # for each step that is relabelled
LOOK_AHEAD = 100  # steps, within which a goal is picked
SOON, STILL = 8, 0.03  # steps, and the weight of one after which nothing moves in those
JUDGED_STEPS, PLENTY = 2048, 2**20
PROBED_STEPS, PROBED_NUMBERS = 64, 1024  # to weigh the parts of a goal: the latter bounds the parts tried times all parts
SLIGHT = 0.01  # of the whole goal's effect on the reward: a part with less is relabelled only that far
TOLERANCE = 1e-3  # of the largest reward
STRAYS = 0.01  # the share of steps that may disagree, since rounding can move one across a threshold


class Hindsight:
    """For one update. A goal is named by the id of the row that achieved it."""

    def __init__(self, env: GoalEnv, replay: Store):
        self.env, self.replay, self._rewards = env, replay, env.rewards

    def _goals(self, key: str, ids: np.ndarray) -> np.ndarray:
        return self.replay.rows.obs[key][self.replay.places(ids)]

    def _arguments(self, ids: np.ndarray, goals: np.ndarray) -> Goals:
        stored = self.replay.rows.infos
        pickles = [b""] * len(ids) if stored is None else stored[self.replay.places(ids)].tolist()
        infos = {each: unpacked(each) for each in set(pickles)}
        return Goals(self._goals(ACHIEVED, self.replay.following(ids)), goals, np.array([*map(infos.get, pickles)], object))

    def _as_played(self, ids: np.ndarray) -> tuple[Goals, np.ndarray]:
        """
        Those steps' own goals, and ``compute_reward``'s rewards. Where a goal moves, GoalEnv pays for the one in the
        observation that the step returns, and other environments for the one before it.
        """
        played = self.replay.outcomes(ids)[0]
        after, before = (self._arguments(ids, self._goals(DESIRED, rows)) for rows in (self.replay.following(ids), ids))
        rewards = self._rewards(after)
        if (before.desired != after.desired).any():
            others = self._rewards(before)
            closer = np.abs(others - played) < np.abs(rewards - played)
            after.desired[closer], rewards[closer] = before.desired[closer], others[closer]
        return after, rewards

    def check(self, ids: np.ndarray) -> None:
        """That ``compute_reward`` gives those steps' rewards. A step that ends an episode may add a penalty."""
        self.env.check_goals()
        played, terminated = self.replay.outcomes(ids)
        computed = self._as_played(ids)[1]
        exempt = terminated & (played < computed)
        wrong = (np.abs(played - computed) > TOLERANCE * np.abs(played).max()) & ~exempt
        if wrong.sum() > max(STRAYS * len(ids), 1):
            raise ValueError(
                f"compute_reward disagrees with the rewards that were played in {wrong.sum()} of {len(ids)} steps, such as "
                f"{computed[wrong][0]:g} for {played[wrong][0]:g}, so hindsight would learn another task. A wrapper or a "
                f"callback that changes rewards, or changes or stacks goals, must change compute_reward too. {REMEDY}"
            )

    @cached_property
    def share(self) -> float:
        """
        Of the samples, those that are relabelled. A goal from an episode's future hides the risks that it survived, so the
        share falls as episodes come to end at their own goals: from the reward for another's goal, to that for the very place.
        Episodes that ended with a penalty are left out, or a policy that takes those risks would keep the share up.
        """
        replay = self.replay
        following = replay.following(ids := replay.latest(JUDGED_STEPS))
        last = ids[replay.following(following) == following]
        played, (arguments, own) = replay.outcomes(last)[0], self._as_played(last)
        if not (survived := played >= own - TOLERANCE * np.abs(played).max()).any():
            return MAX_SHARE
        achieved, infos, own = arguments.achieved[survived], arguments.infos[survived], own[survived]
        others = self._goals(DESIRED, replay.draw(len(own), np.random.default_rng(0)))
        by_chance, best = (self._rewards(Goals(achieved, each, infos)).mean() for each in (others, achieved))
        progress = min(max((own.mean() - by_chance) / (best - by_chance), 0.0), 1.0) if best > by_chance else 1.0
        return MAX_SHARE * max(1 - float(progress) - replay.size() / PLENTY, 0.0)

    def segments(self, draw: Callable[[int], np.ndarray], count: int, rng: np.random.Generator) -> Segments:
        """About ``count`` steps, each run of them with a goal from its future. ``draw`` gives some steps at random."""
        ids, is_step, rewards, terminated, _ = self.replay.segments(self.eventful(draw, count, rng), SEGMENT, rng, True)
        starts = np.append(True, ~is_step[:-1])
        goals = self.later_goals(ids[starts], rng)[starts.cumsum() - 1]
        rewards[is_step], terminated[is_step] = self.outcomes(ids[is_step], goals[is_step])
        return Segments(ids, is_step, rewards, terminated, goals)

    def eventful(self, draw: Callable[[int], np.ndarray], count: int, rng: np.random.Generator) -> np.ndarray:
        """Some steps, the likelier the more is achieved soon after, or if a crash follows. A still object teaches little."""
        ids = draw(CANDIDATES * count)
        later, ends = ids, np.zeros(len(ids), dtype=bool)
        for _ in range(SOON):
            later, ends = self.replay.following(later), ends | self.replay.outcomes(later)[1]
        moves = (
            np.abs(self._goals(ACHIEVED, later).astype(np.float32) - self._goals(ACHIEVED, ids)).reshape(len(ids), -1).sum(1)
        )
        weights = np.maximum((moves / (moves.mean() + 1e-30)).clip(STILL, 1).astype(float), ends)
        return rng.choice(ids, count, p=weights / weights.sum())

    def later_goals(self, ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each step, one of the rows that follow it in its episode."""
        path = [self.replay.following(ids)]
        while len(path) < LOOK_AHEAD and ((following := self.replay.following(path[-1])) > path[-1]).any():
            path.append(following)
        return np.array(path)[rng.integers(1 + np.count_nonzero(np.diff(path, axis=0), axis=0)), np.arange(len(ids))]

    @cached_property
    def _weights(self) -> np.ndarray:
        """
        From 0 to 1, how far the reward depends on each part of a goal. One that it ignores, such as a parked car's speed,
        stays as it was played, or it would tell how the goal was reached, as no real one does.
        """
        rng = np.random.default_rng(0)
        ids, others = self.replay.draw(2 * PROBED_STEPS, rng).reshape(2, -1)
        achieved, desired, infos = self._arguments(ids, self._goals(DESIRED, others))
        count, flat = achieved[0].size, achieved.reshape(len(ids), -1)

        def effect(part: np.ndarray, beside: np.ndarray | bool) -> float:
            """Of missing the goal in that part, where it is also missed in those ``beside`` it."""
            goals = (np.where(each, desired.reshape(flat.shape), flat) for each in (beside | part, beside & ~part))
            missed, met = (self._rewards(Goals(achieved, each.reshape(achieved.shape), infos)) for each in goals)
            return float(np.abs(missed - met).mean())

        # Each part may be within a tolerance that together they exceed, so half of the probes miss other parts too
        beside, whole = rng.random(flat.shape) < np.linspace(-1, 1, len(ids))[:, None], effect(np.ones(count, bool), False)
        weights = np.ones(count)
        for place in range(min(count, PROBED_NUMBERS // count)):
            if (found := effect(np.arange(count) == place, beside)) < SLIGHT * whole:
                weights[place] = found / (SLIGHT * whole)
        return weights.reshape(achieved.shape[1:])

    def _desired(self, own: np.ndarray, goals: np.ndarray) -> np.ndarray:
        """What was achieved, unless the space of desired goals has no such value."""
        achieved, space = self._goals(ACHIEVED, goals), self.replay.observation_space[DESIRED]  # type: ignore[index]
        beyond = isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and achieved >= choice_sizes(space)
        desired, slight = np.where(beyond, own, achieved).astype(own.dtype), self._weights < 1
        mixed = self._weights[slight] * desired[:, slight] + (1 - self._weights[slight]) * own[:, slight]
        desired[:, slight] = mixed if own.dtype.kind == "f" else mixed.round()
        return desired

    def relabelled(self, obs: dict[str, np.ndarray], goals: np.ndarray) -> dict[str, np.ndarray]:
        """Rows whose goal is negative keep their own."""
        desired = obs[DESIRED].copy()
        desired[goals >= 0] = self._desired(desired[goals >= 0], goals[goals >= 0])
        return obs | {DESIRED: desired}

    def outcomes(self, ids: np.ndarray, goals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those steps' rewards and terminations under other goals. An end that was not the goal's stays, with its penalty."""
        played, terminated = self.replay.outcomes(ids)
        arguments = self._arguments(ids, self._desired(self._goals(DESIRED, ids), goals))
        rewards = self._rewards(arguments)
        ended = np.flatnonzero(terminated)
        own, own_rewards = self._as_played(ids[ended])
        failed = ~self._ends(own, own_rewards)
        terminated = self._ends(arguments, rewards)
        terminated[ended[failed]] = True
        rewards[ended[failed]] += (played[ended] - own_rewards)[failed]
        return rewards, terminated

    def _ends(self, arguments: Goals, rewards: np.ndarray) -> np.ndarray:
        """
        Whether the goal ends the episode. Unless the environment says so for each row, it does where it pays more than any
        step that went on, if such a step has ended one. Before that is known, one that pays far more is taken to end it, if
        going on pays nothing: the opposite mistake would leave values that keep the policy from the goal.
        """
        if (ends := self.env.ends(arguments)) is not None:
            return ends
        steps = self.replay.summary()
        if steps.best_ending > steps.best_going_on:
            return rewards > steps.best_going_on
        return (rewards > steps.best_going_on + steps.reward_variance**0.5) & (steps.best_going_on <= 0)
