"""Logs of a drawn task, from a controller that is good, poor or each in turn, and noisy or deterministic."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarks.drawn.control import Fall, Plant, Runaway
from benchmarks.drawn.decisions import Payback, Table

N_STEPS = 10_000


def episode(env: Any, policy: Callable[[Any], Any], seed: int) -> dict[str, Any]:
    """With Minari's fields."""
    observations, rows = [env.reset(seed=seed)[0]], []
    while not rows or not any(rows[-1][2:]):
        obs, *outcome, _ = env.step(action := policy(observations[-1]))
        observations.append(obs)
        rows.append((action, *outcome))
    columns = map(np.array, [observations, *zip(*rows, strict=True)])
    return dict(zip(("observations", "actions", "rewards", "terminations", "truncations"), columns, strict=True))


class Logs:
    """:ivar task: Its seed is the draw's"""

    def __init__(self, seed: int):
        self.rng = rng = np.random.default_rng([seed, *b"Logs"])
        families = Plant, Fall, Runaway, Table, Payback
        self.task = families[seed % len(families)](seed)
        self.quality, self.noisy = ("good", "poor", "mixed")[seed % 3], bool(rng.random() < 0.6)
        self.side = rng.normal(size=spaces.flatdim(self.task.observation_space))
        self.facts = dict(family=type(self.task).__name__.lower(), quality=self.quality, noisy=self.noisy)
        self._episodes, self._spread = 0, self._spread_of_the_best()

    def _spread_of_the_best(self) -> Any:
        task, actions = self.task, []
        task.mean_return(task.playing(lambda: actions.append(task.best()) or actions[-1]))
        return np.std(actions, axis=0)

    def rule(self, obs: Any) -> Any:
        """A poor controller does a third of what it should, or in half of the states takes the first choice."""
        task = self.task
        self._episodes += task.age == 0
        poor, action = self.quality == "poor" or (self.quality == "mixed" and self._episodes % 2), task.best()
        if isinstance(space := task.action_space, spaces.Box):
            action = action / 3 if poor else action
            action = action + self.noisy * np.maximum(self._spread, 0.01) / 2 * self.rng.normal(size=space.shape)
            return np.clip(task.playing(lambda: action)(obs), space.low, space.high)
        if self.noisy and self.rng.random() < 0.2:
            return self.rng.integers(space.n)
        return 0 if poor and self.side @ spaces.flatten(task.observation_space, obs) > 0 else action

    def episodes(self) -> list[dict[str, Any]]:
        self.task.scoring, found = False, []
        while sum(len(each["rewards"]) for each in found) < N_STEPS:
            found.append(episode(self.task, self.rule, len(found)))
        return found
