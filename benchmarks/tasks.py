"""The benchmarks' own environments, and one way to make any task by name."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.envs import BitFlippingEnv

from benchmarks.coordination import TASKS as COORDINATION
from benchmarks.everyday import TASKS as EVERYDAY
from benchmarks.goals import Push, ShortCut
from benchmarks.sparse import TASKS as SPARSE
from examples.job_shop import JobShop


class DeepMindControl(gym.Env):
    """A task of dm_control (`pip install dm-control`), with flat observations and each action played twice."""

    def __init__(self, domain: str, task: str):
        os.environ.setdefault("MUJOCO_GL", "disable")
        self.env = import_module("dm_control.suite").load(domain, task)
        bounds = self.env.action_spec()
        self.action_space = gym.spaces.Box(np.float32(bounds.minimum), np.float32(bounds.maximum))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.reset()[0].shape)

    @staticmethod
    def _observe(step: Any) -> np.ndarray:
        return np.concatenate([np.ravel(part) for part in step.observation.values()], dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        if seed is not None:
            self.env.task.random.seed(seed)
        return self._observe(self.env.reset()), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        first, second = self.env.step(action), self.env.step(action)
        return self._observe(second), first.reward + second.reward, False, second.last(), {}


class TMaze(gym.Env):
    """The first observation says which way to turn, for 1 or -1, at a corridor's end. Until then only "ahead" is legal."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(3)

    def __init__(self, length: int = 20):
        self.length = length

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.place, self.cue = 0, self.np_random.choice([-1, 1])
        return np.float32([self.cue, 0]), {}

    def action_masks(self) -> list[bool]:
        return [self.place < self.length, *[self.place == self.length] * 2]

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.place += 1
        turned = self.place > self.length
        return np.float32([0, self.place == self.length]), float(turned * self.cue * (2 * action - 3)), turned, False, {}


def _without_velocities(task: str) -> gym.Env:
    return import_module("rl_zoo3.wrappers").MaskVelocityWrapper(gym.make(task))


def _positions(task: str, count: int) -> gym.Env:
    """Of a MuJoCo task, whose velocities come last."""
    space = gym.spaces.Box(-np.inf, np.inf, (count,), np.float64)
    return gym.wrappers.TransformObservation(gym.make(task), lambda obs: obs[:count], space)


def _parking() -> gym.Env:
    """Of highway-env (`pip install highway-env`). Its observations are the same without pandas, in a third of the time."""

    def observe(self: Any) -> dict[str, np.ndarray]:
        if not (car := self.observer_vehicle):
            return original(self)
        now, goal = (np.array([*map(each.to_dict().get, self.features)]) / self.scales for each in (car, car.goal))
        return dict(observation=now, achieved_goal=now.copy(), desired_goal=goal)

    kind = import_module("highway_env.envs.common.observation").KinematicsGoalObservation
    original, kind.observe = kind.observe, observe
    return gym.make("highway_env:parking-v0")


def _breakout() -> gym.Env:
    """Of MinAtar (`pip install minatar`). A perfect player would never end an episode."""
    env = import_module("minatar.gym").BaseEnv("breakout", use_minimal_action_set=True)
    return gym.wrappers.TimeLimit(env, 2000)


DM_CONTROL = ["cheetah-run", "walker-run", "reacher-hard", "quadruped-walk", "finger-turn_hard"]
_MAKERS: dict[str, Callable[[], gym.Env]] = {
    **EVERYDAY,
    **SPARSE,
    **COORDINATION,
    **{name: partial(DeepMindControl, *name.split("-")) for name in DM_CONTROL},
    **{
        f"{name}NoVel-{version}": partial(_without_velocities, f"{name}-{version}")
        for name, version in [("CartPole", "v1"), ("Pendulum", "v1"), ("MountainCarContinuous", "v0")]
    },
    "HopperNoVel-v5": partial(_positions, "Hopper-v5", 5),
    "HalfCheetahNoVel-v5": partial(_positions, "HalfCheetah-v5", 8),
    "Taxi, one-hot": lambda: gym.wrappers.FlattenObservation(gym.make("Taxi-v4")),
    "T-maze": TMaze,
    "Job shop": JobShop,
    "Breakout": lambda: gym.wrappers.FlattenObservation(_breakout()),
    "Breakout, picture": _breakout,
    "parking-v0": _parking,
    "Push": Push,
    "Short cut": ShortCut,
    "Twelve bits": partial(BitFlippingEnv, 12, max_steps=12),
}


def make(task: str) -> gym.Env:
    return _MAKERS[task]() if task in _MAKERS else gym.make(task)
