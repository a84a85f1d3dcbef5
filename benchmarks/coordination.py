"""
Tasks whose choices pay only together. Each step is an episode, in one of eight contexts that are seen one-hot.
The best policy earns 1.
"""

import itertools
from functools import cache

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete

N_CONTEXTS = 8


class Game(gym.Env):
    observation_space = Box(0, 1, (N_CONTEXTS,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.context = int(self.np_random.integers(N_CONTEXTS))
        return np.eye(N_CONTEXTS, dtype=np.float32)[self.context], {}

    def step(self, action):
        reward = self.pay(self.context, np.asarray(action, int)) / best(type(self), self.context)
        return np.zeros(N_CONTEXTS, np.float32), float(reward), True, False, {}


@cache
def worths(context, *shape):
    return np.random.default_rng(context).uniform(0.2, 1, shape)


@cache
def best(game, context):
    sizes = getattr(game.action_space, "nvec", [2] * game.action_space.shape[0])
    return max(game.pay(context, np.array(action)) for action in itertools.product(*map(range, sizes)))


class Matching(Game):
    """Three pairs of picks from five. A pair pays if it matches, after a shift that depends on the context."""

    action_space = MultiDiscrete([5] * 6)

    @staticmethod
    def pay(context, action):
        return np.sum((action[:3] + context * np.arange(1, 4)) % 5 == action[3:])


class Budget(Game):
    """Of eight items, those that are taken pay their worth. Taking more than three costs 1 instead."""

    action_space = MultiBinary(8)

    @staticmethod
    def pay(context, action):
        return action @ worths(context, 8) if action.sum() <= 3 else -1.0


class Assignment(Game):
    """Each of five workers picks one of five machines, and produces only if no other has picked it."""

    action_space = MultiDiscrete([5] * 5)

    @staticmethod
    def pay(context, action):
        return worths(context, 5, 5)[np.arange(5), action] @ (np.bincount(action, minlength=5)[action] == 1)


TASKS = {task.__name__: task for task in (Matching, Budget, Assignment)}
