"""
Small, cheap tasks of the kind that users bring: random rewards, rare events, hard limits.
Each has a simple `rule` to compare with. Episodes last 50 steps, unless it says otherwise. `score` plays 2,000 fixed
steps, and takes the rewards of a gamble at their expectation.
"""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

f = np.float32


class Task(gym.Env):
    length, at_expectation = 50, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.rng = 0, self.np_random
        self.start()
        return self.observe(), {}

    def step(self, action):
        reward, self.age = float(self.act(action)), self.age + 1
        return self.observe(), reward, False, self.age == self.length, {}


class Spot(Task):
    """Buying on the spot market saves 1 a unit. A spike, whose chance (0 to 10%) is forecast, costs 40."""

    observation_space, action_space = Box(0, 1, (1,)), Box(0, 1, (1,))

    def start(self):
        self.risk = self.rng.uniform(0, 0.1)

    def observe(self):
        return f([self.risk])

    def act(self, action):
        spike = self.risk if self.at_expectation else self.rng.random() < self.risk
        self.start()
        return action[0] * (1 - 40 * spike)

    def rule(self, obs):
        return f([obs[0] < 0.025])


class Feed(Task):
    """A feed rate earns itself, up to a drifting capacity. Beyond that the batch is scrapped."""

    observation_space, action_space = Box(0, 1, (1,)), Box(0, 1, (1,))

    def start(self):
        self.capacity = self.rng.uniform(0.3, 0.8)

    def observe(self):
        return f([self.capacity])

    def act(self, action):
        reward = action[0] if action[0] <= self.capacity else -1
        self.capacity = np.clip(self.capacity + 0.05 * self.rng.normal(), 0.3, 0.8)
        return reward

    def rule(self, obs):
        return f([obs[0] - 0.005])


class Zones(Task):
    """32 heaters follow 32 low demands. Four of them matter 20 times as much."""

    observation_space, action_space = Box(0, 1, (32,)), Box(0, 1, (32,))
    weights = np.where(np.arange(32) < 4, 20.0, 1.0)

    def start(self):
        self.demands = self.rng.uniform(0, 0.3, 32)

    def observe(self):
        return f(self.demands)

    def act(self, action):
        reward = -(self.weights * (action - self.demands) ** 2).sum()
        self.demands = np.clip(0.15 + 0.9 * (self.demands - 0.15) + 0.04 * self.rng.normal(size=32), 0, 1)
        return reward

    def rule(self, obs):
        return obs


class Maintain(Task):
    """Output falls with wear, and a service costs 35. Episodes last 600."""

    length, observation_space, action_space = 600, Box(0, 1, (1,)), Discrete(2)

    def start(self):
        self.wear = self.rng.uniform(0, 0.6)

    def observe(self):
        return f([self.wear])

    def act(self, action):
        self.wear = 0 if action else min(self.wear + self.rng.uniform(0, 0.01), 1)
        return 1 - self.wear - 35 * int(action)

    def rule(self, obs):
        return int(obs[0] > 0.59)


class Queues(Task):
    """Four servers each pick one of five queues, and are quicker at their own. The cost is the backlog."""

    observation_space, action_space = Box(0, 20, (5,)), MultiDiscrete([5] * 4)
    speeds = np.c_[0.3 + 0.6 * np.eye(4), np.full(4, 0.5)]

    def start(self):
        self.waiting = self.rng.integers(0, 4, 5).astype(float)

    def observe(self):
        return f(self.waiting)

    def act(self, action):
        for server, queue in enumerate(action):
            self.waiting[queue] = max(self.waiting[queue] - (self.rng.random() < self.speeds[server, queue]), 0)
        self.waiting = np.minimum(self.waiting + self.rng.poisson(0.5, 5), 20)
        return -self.waiting.sum() / 10

    def rule(self, obs):
        return (self.speeds * obs).argmax(1)


TASKS = {task.__name__: task for task in (Spot, Feed, Zones, Maintain, Queues)}


def score(task, model=None):
    """The mean deterministic return of a model, or else of the task's rule."""
    env, total = task(), 0.0
    env.at_expectation = True
    for episode in range(episodes := 2000 // env.length):
        (obs, _), state = env.reset(seed=9000 + episode), None
        for age in range(env.length):
            action, state = model.predict(obs, state, np.array([age == 0]), True) if model else (env.rule(obs), None)
            obs, reward, *_ = env.step(action)
            total += reward
    return total / episodes
