"""Families that ask what an action is worth: under noise, after a delay, or while the task changes."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from benchmarks.drawn.base import Drawn, between


class Signal(Drawn):
    """Each step is a new decision that changes nothing later. Two of many features matter, and rewards are noisy."""

    def draw(self, rng: np.random.Generator) -> None:
        width, self.noise, self.length = int(rng.integers(5, 31)), between(rng, 0.5, 4), int(rng.choice([1, 50, 250]))
        self.weights = np.zeros((int(rng.integers(2, 5)), width))
        self.weights[:, :2] = rng.normal(size=(len(self.weights), 2))
        self.weights -= self.weights.mean(0)
        self.weights /= np.linalg.norm(self.weights, axis=1).mean()
        self.chooses, self.terminates, self.episodes = rng.random() < 0.5, self.length == 1, 2000 // self.length
        self.observation_space = Box(-np.inf, np.inf, (width,))
        self.action_space = Discrete(len(self.weights)) if self.chooses else Box(-1, 1, (1,))
        self.facts = dict(features=width, noise=round(self.noise, 1), length=self.length, chooses=bool(self.chooses))

    def start(self) -> None:
        self.features = self.rng.normal(size=self.weights.shape[1])

    def observe(self) -> Any:
        return np.float32(self.features)

    def act(self, action: Any) -> float:
        gains = self.weights @ self.features
        self.start()
        return gains[int(action)] if self.chooses else 2 * gains[0] * action[0] - 1.5 * action[0] ** 2

    def best(self) -> Any:
        gains = self.weights @ self.features
        return gains.argmax() if self.chooses else np.clip(gains[:1] / 1.5, -1, 1)


class Table(Drawn):
    """A random decision process, in which the states that pay are reached by actions that cost."""

    def draw(self, rng: np.random.Generator) -> None:
        n, k, self.form = int(rng.integers(10, 60)), int(rng.integers(2, 6)), str(rng.choice(["number", "one-hot", "code"]))
        moves, slip = np.zeros((n, k, n)), rng.uniform(0, 0.3)
        for chance in (1 - slip, slip):
            np.add.at(moves, (*np.indices((n, k)), (np.arange(n)[:, None] + rng.integers(-3, 4, (n, k))) % n), chance)
        self.moves = 0.99 * moves + 0.01 / n
        self.rewards = rng.exponential(size=(n, 1)) ** 2 - rng.uniform(size=(n, k)) + rng.choice([0, 0, -20, 20])
        action_values = np.zeros((n, k))
        for _ in range(500):
            action_values = self.rewards + 0.99 * self.moves @ action_values.max(1)
        self.policy, self.noise = action_values.argmax(1), rng.choice([0, 1])
        self.codes = np.float32(rng.normal(size=(n, 8)) if self.form == "code" else np.eye(n))
        self.observation_space = Discrete(n) if self.form == "number" else Box(-np.inf, np.inf, self.codes[0].shape)
        self.action_space, self.facts = Discrete(k), dict(states=n, form=self.form, noise=int(self.noise))

    def start(self) -> None:
        self.state = int(self.rng.integers(len(self.codes)))

    def observe(self) -> Any:
        return self.state if self.form == "number" else self.codes[self.state]

    def act(self, action: Any) -> float:
        reward = self.rewards[self.state, int(action)]
        self.state = int(self.moves[self.state, int(action)].cumsum()[:-1].searchsorted(self.rng.random()))
        return reward

    def best(self) -> Any:
        return self.policy[self.state]


class Payback(Drawn):
    """Spending builds a stock that pays slowly, with falling returns. There may be a lump sum that no action affects."""

    steps, length, episodes = 20_480, 400, 3

    def draw(self, rng: np.random.Generator) -> None:
        self.decay, self.level, self.noise = 1 / between(rng, 5, 50), rng.uniform(0.3, 0.8), rng.choice([0, 0.3])
        self.lump = int(rng.choice([0, 0, 50]))
        self.observation_space, self.action_space = Box(-np.inf, np.inf, (2,)), Box(0, 1, (1,))
        self.facts = dict(delay=round(1 / self.decay), noise=float(self.noise), lump=self.lump)

    def start(self) -> None:
        self.stock = self.rng.uniform(0, 0.3)

    def observe(self) -> Any:
        return np.float32([self.stock, self.age % 100 / 100])

    def act(self, action: Any) -> float:
        spent, income = float(action[0]), 3 * self.stock - self.stock**2 / self.level
        self.stock += self.decay * (spent - self.stock)
        return income - spent + self.lump * (self.age % 100 == 99)

    def best(self) -> Any:
        """The quickest way to the stock that earns most."""
        return np.clip([self.stock + (self.level - self.stock) / self.decay], 0, 1)


class Drift(Drawn):
    """What is wanted changes unseen while the agent learns, as under a curriculum. Only the last wish is scored."""

    steps, length, episodes = 16_384, 50, 10

    def draw(self, rng: np.random.Generator) -> None:
        self.wishes, self.scale = rng.uniform(-0.5, 0.5, (2, 2, 3)), rng.choice([1, 1, 0.05, 20])
        self.when, self.lasting, self.clock = rng.uniform(2000, 8000), rng.choice([1, 4000]), 0
        self.observation_space, self.action_space = Box(-1, 1, (3,)), Box(-1, 1, (2,))
        self.facts = dict(scale=float(self.scale), when=round(self.when), lasting=int(self.lasting))

    def start(self) -> None:
        self.features = self.rng.uniform(-1, 1, 3)

    def observe(self) -> Any:
        return np.float32(self.features)

    def progress(self) -> float:
        return 1.0 if self.scoring else min(max((self.clock - self.when) / self.lasting, 0.0), 1.0)

    def act(self, action: Any) -> float:
        reward = -(self.scale ** self.progress()) * np.square(action - self.best()).sum()
        self.clock += self.n_envs
        self.start()
        return reward

    def best(self) -> Any:
        return np.clip((self.wishes[0] + self.progress() * (self.wishes[1] - self.wishes[0])) @ self.features, -1, 1)


class Placeholder(Drift):
    """Its bounds only stand for "unbounded", and what is wanted stays the same."""

    steps = 8192

    def draw(self, rng: np.random.Generator) -> None:
        super().draw(rng)
        bound = 10.0 ** int(rng.integers(2, 5))
        self.wishes[1], self.scale, self.action_space = self.wishes[0], 1, Box(-bound, bound, (2,))
        self.facts = dict(bound=bound)
