"""Families in which a state must be held in place."""

from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from scipy.linalg import expm, solve_discrete_are
from scipy.ndimage import gaussian_filter1d, map_coordinates

from benchmarks.drawn.base import Costly, Drawn, between


class Plant(Costly):
    """Masses and springs under a quadratic cost, with no end stops. Some actuators may be far stronger than is needed."""

    def draw(self, rng: np.random.Generator) -> None:
        self.n = n = int(rng.integers(1, 4))
        stiffness, spread = rng.choice([0, 0, 1, -0.2]), rng.choice([1, 1, 5, 25])
        coupling, damping = rng.normal(size=(n, n)), between(rng, 0.1, 1)
        rates = np.block([[np.zeros((n, n)), np.eye(n)], [-stiffness * coupling @ coupling.T / n, -damping * np.eye(n)]])
        self.gains = 5 * rng.permutation(np.geomspace(spread, 1, n))
        self.A, self.B = expm(0.05 * rates), 0.05 * np.vstack([np.zeros((n, n)), np.linalg.qr(rng.normal(size=(n, n)))[0]])
        self.effort, self.units = between(rng, 0.002, 0.02), np.exp(rng.normal(size=2 * n))
        cost = solve_discrete_are(self.A, self.B, np.diag(np.repeat([1.0, 0.0], n)), self.effort * np.eye(n))
        self.feedback = np.linalg.solve(self.effort * np.eye(n) + self.B.T @ cost @ self.B, self.B.T @ cost @ self.A)
        self.observation_space, self.action_space = Box(-np.inf, np.inf, (2 * n,)), Box(-1, 1, (n,))
        self.facts = dict(masses=n, stiffness=float(stiffness), spread=int(spread))

    def start(self) -> None:
        self.state = np.append(self.rng.uniform(-1, 1, self.n), np.zeros(self.n))

    def observe(self) -> Any:
        return np.float32(self.units * self.state)

    def act(self, action: Any) -> float:
        force, place = self.gains * action, self.state[: self.n]
        self.state = self.A @ self.state + self.B @ (force + 0.3 * self.rng.normal(size=self.n))
        return -place @ place - self.effort * force @ force

    def best(self) -> Any:
        return -self.feedback @ self.state / self.gains


class Fall(Drawn):
    """
    A body topples unless it is held, and earns the more the further it leans. A fall ends the episode. Either living pays,
    or living costs and the fall costs more. The best policy is from value iteration on a grid.
    """

    length, episodes = 200, 10
    MAX_RATE, CELLS = 3.0, 81

    def draw(self, rng: np.random.Generator) -> None:
        self.gravity, self.gust, self.pay = rng.uniform(1, 4), between(rng, 0.02, 0.08), rng.uniform(0.5, 2)
        self.strength, self.effort = self.gravity * between(rng, 1.2, 4), between(rng, 0.01, 0.2)
        self.wage, self.penalty = [(1.0, 0.0), (-self.pay, 200 * (1 + self.pay))][rng.integers(2)]
        self.chooses, n_idle = rng.random() < 0.3, int(rng.choice([0, 0, 3]))
        self.pushes = np.linspace(-1, 1, rng.choice([3, 5]) if self.chooses else 21)
        self.noise, self.units = rng.choice([0, 0.3]), np.exp(rng.normal(size=2 + rng.choice([0, 0, 6])))
        self.observation_space = Box(-np.inf, np.inf, self.units.shape)
        self.action_space = Discrete(len(self.pushes)) if self.chooses else Box(-1, 1, (1 + n_idle,))
        self.facts = dict(living="pays" if self.wage > 0 else "costs", chooses=bool(self.chooses), features=len(self.units))

    def start(self) -> None:
        self.lean, self.rate = self.rng.uniform(-0.2, 0.2, 2)

    def observe(self) -> Any:
        return np.float32(self.units * [self.lean, self.rate, *self.rng.normal(size=len(self.units) - 2)])

    def _step(self, lean: Any, rate: Any, push: Any) -> tuple[Any, Any, Any]:
        """The next lean, the next rate before the gust, and the reward."""
        rate = 0.95 * rate + 0.1 * (self.gravity * lean + self.strength * push)
        lean = lean + 0.1 * rate
        return lean, rate, np.where(np.abs(lean) > 1, -self.penalty, self.wage + self.pay * lean - self.effort * push**2)

    def act(self, action: Any) -> float:
        self.lean, rate, reward = self._step(self.lean, self.rate, self.pushes[action] if self.chooses else action[0])
        self.rate, self.over = rate + self.gust * self.rng.normal(), bool(abs(self.lean) > 1)
        return reward

    def _action_values(self, values: np.ndarray, lean: Any, rate: Any) -> np.ndarray:
        """``values`` are those on the grid before a gust."""
        lean, rate, rewards = self._step(lean, rate, self.pushes)
        cells = (np.array([lean, rate / self.MAX_RATE]) + 1) * (self.CELLS - 1) / 2
        return rewards + 0.995 * (np.abs(lean) <= 1) * map_coordinates(values, cells, order=1, mode="nearest")

    @cached_property
    def _values(self) -> np.ndarray:
        axis, values = np.linspace(-1, 1, self.CELLS), np.full((self.CELLS, self.CELLS), 200 * (1 + self.pay) - self.penalty)
        for _ in range(150):
            best = self._action_values(values, axis[:, None, None], self.MAX_RATE * axis[:, None]).max(2)
            values = gaussian_filter1d(best, self.gust * (self.CELLS - 1) / (2 * self.MAX_RATE), axis=1, mode="nearest")
        return values

    def best(self) -> Any:
        index = self._action_values(self._values, self.lean, self.rate).argmax()
        return index if self.chooses else np.eye(self.action_space.shape[0])[0] * self.pushes[index]

    def idle(self) -> Any:
        return len(self.pushes) // 2 if self.chooses else super().idle()


class Runaway(Costly):
    """
    Stocks that demand drains, or queues that arrivals fill, with no bound either way. Each should be held at its level.
    The middle action is up to five times the flow, so a new policy runs away from the first step.
    """

    def draw(self, rng: np.random.Generator) -> None:
        self.n = n = int(rng.integers(1, 4))
        self.capacities, self.spread = np.array([between(rng, 1.6, 10) for _ in range(n)]), rng.uniform(0.1, 0.3)
        self.power, self.length, self.reach = int(rng.integers(1, 3)), int(rng.choice([50, 100, 200])), rng.choice([1, 3])
        self.units, self.levels = rng.choice([-1, 1]) * np.exp(2 * rng.normal(size=n)), rng.choice([0, 10]) * rng.random(n)
        self.observation_space, self.action_space = Box(-np.inf, np.inf, (n,)), Box(0, 1, (n,))
        self.episodes = 2000 // self.length
        self.facts = dict(middles=(self.capacities / 2).round(1).tolist(), power=self.power, length=self.length)

    def start(self) -> None:
        self.excess = self.reach * self.rng.uniform(-1, 1, self.n)

    def observe(self) -> Any:
        return np.float32(self.units * (self.levels + self.excess))

    def act(self, action: Any) -> float:
        self.excess = self.excess + self.capacities * action - 1 - self.spread * self.rng.normal(size=self.n)
        return -np.sum(np.abs(self.excess) ** self.power)

    def best(self) -> Any:
        return np.clip((1 - self.excess) / self.capacities, 0, 1)


class Glitch(Fall):
    """Once in training, a faulty sensor gives a huge reward."""

    def __init__(self, seed: int):
        super().__init__(seed)
        self.n_envs, self.steps_to_glitch = 1, 3000

    def act(self, action: Any) -> float:
        self.steps_to_glitch -= 1
        return super().act(action) + 1e9 * (self.steps_to_glitch == 0 and not self.scoring)
