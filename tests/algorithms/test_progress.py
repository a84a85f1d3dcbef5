"""The warnings about a run that has gone wrong."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_crpn import CRPN, REINFORCE
from tests.helpers import Toy

QUITS, FALLEN = "end its episodes early", "far under its earlier level"


class Scripted(Toy):
    """From the steps so far, ``script`` gives an episode's length, reward and last reward (None at a time limit)."""

    def __init__(self, script, **info):
        super().__init__()
        self.script, self.info = script, info

    def reset(self, **kwargs):
        self.length, self.living, self.last = self.script(self.total)
        self.truncate = self.last is None
        return super().reset(**kwargs)

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        return obs, self.last if terminated else self.living, terminated, truncated, dict(self.info)


def alarms(model, steps):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(steps)
    return [words for each in caught for words in (QUITS, FALLEN) if words in str(each.message)]


def idle_learner(env):
    return REINFORCE("LinearPolicy", env, 1e-9, n_steps=250, seed=0)


def changing(first, then, at=2200):
    return lambda steps: first if steps < at else then


@pytest.mark.parametrize(
    ("first", "then", "info", "expected"),
    [
        ((30, -1, -1), (10, -1, -1), {}, [QUITS]),
        ((50, -1, None), (10, -1, -5), {}, [QUITS]),
        ((30, -1, -1), (10, -1, -1), dict(is_success=True), []),
        ((50, -1, None), (10, -1, -1), {}, []),
        ((30, -1, 20), (10, -1, 20), {}, []),
        ((10, -1, -1), (10, -1, -1), {}, []),
    ],
    ids=["falls sooner", "cheap crash", "success", "hard goal", "prize", "fixed length"],
)
def test_quitting_is_told_from_reaching_a_goal(first, then, info, expected):
    assert alarms(idle_learner(Scripted(changing(first, then), **info)), 7000) == expected


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([1, 9, 9, 2, 2, 2, 2, 2, 2, 2], [FALLEN]),
        ([-1, -1, -5, -5, -5, -5, -5, -5], [FALLEN]),
        ([1, 9, 9, 2, 2, 9, 9, 9, 9, 9], []),
        ([1, 9, 9, 7, 7, 7, 7, 7, 7, 7], []),
    ],
    ids=["collapse", "worse than the start", "a dip", "a small loss"],
)
def test_only_a_deep_and_lasting_fall_is_warned_of(levels, expected):
    env = Scripted(lambda steps: (25, levels[min(steps // 1250, len(levels) - 1)], None))
    assert alarms(idle_learner(env), 1250 * len(levels)) == expected


def test_returns_are_the_environments_own_across_rollouts_and_environments():
    envs = DummyVecEnv([lambda length=length: Scripted(lambda _: (length, 100 / length, None)) for length in (7, 300)])
    model = idle_learner(VecNormalize(envs, norm_reward=False)).learn(3000)
    assert [window.total for window in model._adviser.progress.windows] == pytest.approx([100, 100])


def test_noisy_returns_raise_no_alarm():
    rng = np.random.default_rng(0)
    assert not alarms(idle_learner(Scripted(lambda _: (100, rng.normal(), None))), 20_000)


@pytest.mark.learning
def test_a_pole_that_costs_to_hold_is_dropped_with_a_warning():
    env = make_vec_env(lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), np.negative), 4, seed=0)
    assert alarms(CRPN("MlpPolicy", env, seed=0), 6144) == [QUITS]
