"""Small tasks that pay nothing until the agent has found its way somewhere. No episode ends early."""

import numpy as np
from gymnasium.spaces import Box

from benchmarks.everyday import Task


class Lift(Task):
    """A hanging pendulum, with a motor of a fifth of its weight, pays 1 for each step within 14 degrees of the top."""

    length, observation_space, action_space = 400, Box(-np.inf, np.inf, (3,)), Box(-1, 1, (1,))

    def start(self):
        self.angle, self.spin = np.pi + self.rng.normal(0, 0.1), 0.0

    def observe(self):
        return np.float32([np.cos(self.angle), np.sin(self.angle), self.spin])

    def act(self, action):
        self.spin += 0.04 * (20 * np.sin(self.angle) + 4 * action[0] - 0.2 * self.spin)
        self.angle += 0.04 * self.spin
        return np.cos(self.angle) > 0.97


class SwingUp(Task):
    """A pole hangs from a cart on a short rail. It pays 1 for each step upright, in the rail's middle third."""

    length, observation_space, action_space = 500, Box(-np.inf, np.inf, (5,)), Box(-1, 1, (1,))

    def start(self):
        self.place, self.speed, self.angle, self.spin = self.rng.normal([0, 0, np.pi, 0], 0.02)

    def observe(self):
        return np.float32([self.place, self.speed, np.cos(self.angle), np.sin(self.angle), self.spin])

    def act(self, action):
        push, sin, cos = 9.0 * action[0], np.sin(self.angle), np.cos(self.angle)
        self.spin += 0.02 * 1.5 * (9.8 * sin - push * cos)
        self.angle += 0.02 * self.spin
        self.speed += 0.02 * push
        self.place += 0.02 * self.speed
        if abs(self.place) > 1.8:
            self.place, self.speed = 1.8 * np.sign(self.place), 0.0
        return cos > 0.98 and abs(self.place) < 0.6


class Search(Task):
    """A point starts in one corner of a room. A spot behind a wall pays 1 for each step on it."""

    length, observation_space, action_space = 250, Box(-1, 1, (4,)), Box(-1, 1, (2,))

    def start(self):
        self.place, self.velocity = self.rng.normal(-0.7, 0.05, 2), np.zeros(2)

    def observe(self):
        return np.float32([*self.place, *self.velocity])

    def act(self, action):
        self.velocity = 0.7 * self.velocity + 0.3 * action
        wanted = np.clip(self.place + 0.05 * self.velocity, -1, 1)
        if wanted[0] * self.place[0] <= 0 and wanted[1] < 0.3:
            wanted[0] = self.place[0]
        self.place = wanted
        return np.linalg.norm(self.place - [0.6, -0.5]) < 0.2


TASKS = {task.__name__: task for task in (Lift, SwingUp, Search)}
