"""A family whose actions are a choice with an amount."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

from benchmarks.drawn.base import Costly, between


class Tend(Costly):
    """
    Some levels drift, under a quadratic cost. Each step may move one of them by a bounded amount, so the best action takes
    the furthest. One may be out of reach at each step, under a mask, and a switch may have to match a lamp.
    """

    length, episodes = 50, 20

    def draw(self, rng: np.random.Generator) -> None:
        self.n, self.drift, self.reach = int(rng.integers(2, 6)), between(rng, 0.04, 0.1), rng.uniform(0.3, 0.8)
        self.masked, self.switched, self.keyed = (bool(each) for each in rng.random(3) < [0.4 * (self.n > 2), 0.3, 0.5])
        self.unit, self.units = rng.choice([1, 50]), np.exp(rng.normal(size=self.n))
        parts = dict(which=Discrete(self.n), amount=Box(-self.unit, self.unit, (1,)))
        self.parts = parts | (dict(switch=MultiBinary(1)) if self.switched else {})
        self.observation_space = Box(-np.inf, np.inf, (self.n + 1,))
        self.action_space = Dict(list(self.parts.items())) if self.keyed else Tuple(self.parts.values())
        self.facts = dict(levels=self.n, masked=self.masked, switched=self.switched, keyed=self.keyed)

    def start(self) -> None:
        self.levels = self.rng.uniform(-1, 1, self.n)
        self._shuffle()

    def _shuffle(self) -> None:
        self.lamp, self.legal = self.rng.integers(2), np.arange(self.n) != (self.rng.integers(self.n) if self.masked else -1)

    def action_masks(self) -> np.ndarray:
        return np.append(self.legal, [True, True] * self.switched) > 0

    def observe(self) -> Any:
        return np.float32([*self.units * self.levels, self.lamp])

    def act(self, action: Any) -> float:
        which, amount, *switch = map(action.get, self.parts) if self.keyed else action
        works = self.legal[which] and all(each[0] == self.lamp for each in switch)
        self.levels[which] += works * self.reach * np.clip(amount[0] / self.unit, -1, 1)
        self.levels += self.drift * self.rng.normal(size=self.n)
        self._shuffle()
        return -self.levels @ self.levels

    def action(self, which: int, share: float, switch: int) -> Any:
        """``share`` is of the largest amount."""
        values = (which, np.float32([self.unit * np.clip(share, -1, 1)]), np.int8([switch]))[: len(self.parts)]
        return dict(zip(self.parts, values, strict=True)) if self.keyed else values

    def best(self) -> Any:
        which = int(np.argmax(np.abs(self.levels) * self.legal))
        return self.action(which, -self.levels[which] / self.reach, self.lamp)

    def idle(self) -> Any:
        return self.action(int(self.legal.argmax()), 0.0, 0)


class InOneBox(gym.ActionWrapper):
    """What other libraries need: a score for each value of a choice, of which the highest legal one is played."""

    def __init__(self, task: Tend):
        super().__init__(task)
        self.task, self.action_space = task, Box(-1, 1, (task.n + 1 + task.switched,))

    def action(self, packed: np.ndarray) -> Any:
        task = self.task
        return task.action(int(np.where(task.legal, packed[: task.n], -2).argmax()), packed[task.n], int(packed[-1] > 0))
