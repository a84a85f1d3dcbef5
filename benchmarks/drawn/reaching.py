"""Families in which only one place pays."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from benchmarks.drawn.base import Drawn


class Prize(Drawn):
    """
    Only one far spot in a room pays, and a wall may stand in the way. The actions are amounts, or a choice of nine pushes.
    There may be a small cost of effort, a lump sum, idle actions and sensors of noise.
    """

    steps, length, episodes = 20_480, 150, 5

    def draw(self, rng: np.random.Generator) -> None:
        angle = rng.uniform(0, 2 * np.pi)
        self.ahead, self.aside = np.array([np.cos(angle), np.sin(angle)]), np.array([-np.sin(angle), np.cos(angle)])
        self.spot, self.radius = 0.75 * self.ahead, rng.uniform(0.15, 0.25)
        trifles = dict(effort=0.01, lump=20, idle=4, clutter=6, end=1)
        self.facts = {name: size * bool(rng.random() < 0.4) for name, size in trifles.items()}
        self.noise, self.terminates = rng.choice([0, 1e-3]), bool(self.facts["end"])
        self.chooses, self.wall = bool(rng.random() < 0.3), rng.uniform(0.3, 0.5) * (rng.random() < 0.3)
        self.facts |= dict(idle=self.facts["idle"] * (not self.chooses), chooses=self.chooses, wall=round(self.wall, 2))
        self.observation_space = Box(-np.inf, np.inf, (5 + self.facts["clutter"],))
        self.action_space = Discrete(9) if self.chooses else Box(-1, 1, (2 + self.facts["idle"],))

    def start(self) -> None:
        self.place, self.velocity = self.rng.normal(-0.8 * self.spot, 0.05), np.zeros(2)

    def observe(self) -> Any:
        return np.float32([*self.place, *self.velocity, self.age / self.length, *self.rng.normal(size=self.facts["clutter"])])

    def act(self, action: Any) -> float:
        push = np.array(divmod(int(action), 3)) - 1 if self.chooses else action
        self.velocity = 0.7 * self.velocity + 0.3 * push[:2]
        place = np.clip(self.place + 0.04 * self.velocity, -1, 1)
        if (place @ self.ahead) * (self.place @ self.ahead) <= 0 and abs(place @ self.aside) < self.wall:
            place += (self.place - place) @ self.ahead * self.ahead  # it slides along the wall
        self.place = place
        extras = self.facts["lump"] * (self.age == self.length - 1) - self.facts["effort"] * np.mean(np.square(push))
        return (np.linalg.norm(self.place - self.spot) < self.radius) + extras

    def best(self) -> Any:
        side = self.place @ self.aside
        behind = self.place @ self.ahead < 0 and abs(side) < self.wall
        way = (
            np.copysign(self.wall + 0.05, side) * self.aside + 0.02 * self.ahead - self.place
            if behind
            else self.spot - self.place
        )
        push = np.clip((40 if behind else 10) * way - self.velocity, -1, 1)
        return int((push.round() + 1) @ [3, 1]) if self.chooses else np.append(push, np.zeros(self.facts["idle"]))

    def idle(self) -> Any:
        return 4 if self.chooses else super().idle()


class Goal(Drawn):
    """
    A point moves to a goal, under one of the usual conventions of reward. It may be offered a dash, which is three times as
    fast and may crash. That is never worth it, though every dash on the way to a reached goal has succeeded.
    """

    steps, length, episodes = 8192, 30, 50
    #: The reward away from the goal (None for minus the distance) and at it, whether it ends the episode, and a crash's cost
    CONVENTIONS = ((-1, 0, False, 60), (-1, 0, True, 60), (0, 1, True, 1), (0, 1, False, 30), (None, None, False, 60))

    def draw(self, rng: np.random.Generator) -> None:
        self.n, self.speed = int(rng.integers(2, 4)), rng.uniform(0.12, 0.25)
        self.away, self.there, self.stops, self.penalty = self.CONVENTIONS[rng.integers(len(self.CONVENTIONS))]
        self.chooses, self.risky, self.unit = bool(rng.random() < 0.3), bool(rng.random() < 0.4), np.exp(2 * rng.normal())
        self.radius = self.speed * rng.uniform(0.6, 0.9) * (1 + (self.n > 2))
        self.observation_space = Dict(
            {key: Box(-np.inf, np.inf, (self.n,)) for key in ("observation", "achieved_goal", "desired_goal")}
        )
        self.action_space = (
            MultiDiscrete([3] * self.n + [2] * self.risky) if self.chooses else Box(-1, 1, (self.n + self.risky,))
        )
        self.facts = dict(
            axes=self.n, rewards=[self.away, self.there], stops=self.stops, chooses=self.chooses, risky=self.risky
        )

    def start(self) -> None:
        self.place, self.goal = self.rng.uniform(-0.9, 0.9, (2, self.n))
        if self.chooses:  # on the grid that its moves can reach
            self.place, self.goal = (np.trunc(each / self.speed) * self.speed for each in (self.place, self.goal))

    def observe(self) -> Any:
        place, goal = np.float32(self.unit * self.place), np.float32(self.unit * self.goal)
        return dict(observation=place.copy(), achieved_goal=place, desired_goal=goal)

    def _pay(self, distance: Any) -> Any:
        return -distance if self.away is None else np.where(distance < self.radius, self.there, self.away)

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return self.reward_unit * self._pay(np.linalg.norm(achieved_goal - desired_goal, axis=-1) / self.unit)

    def act(self, action: Any) -> float:
        move, dash = action[: self.n] - self.chooses, max(float(action[-1]), 0.0) * self.risky
        dash *= np.linalg.norm(self.place - self.goal) >= self.radius
        crashed, wall = self.rng.random() < 0.2 * dash, np.trunc(1 / self.speed) * self.speed if self.chooses else 1
        self.place = np.clip(self.place + self.speed * (1 + 2 * dash) * move * (not crashed), -wall, wall)
        distance = np.linalg.norm(self.place - self.goal)
        self.over = bool(crashed or (self.stops and distance < self.radius))
        return self._pay(distance) - self.penalty * crashed

    def best(self) -> Any:
        move = np.append(np.clip((self.goal - self.place) / self.speed, -1, 1), [-1] * self.risky)
        return (move.round() + 1).astype(int) if self.chooses else move

    def idle(self) -> Any:
        return np.array([1] * self.n + [0] * self.risky) if self.chooses else super().idle()
