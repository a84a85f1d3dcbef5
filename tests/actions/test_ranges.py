"""Wide bounds that are real, and those that only stand for "unbounded"."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_crpn import CRPN
from tests.helpers import GRID, Invest, Toy, act, bandits, follow, score


class Irrigate(Toy):
    """Water costs at once, and the harvest pays five times that, up to 600 litres a day."""

    def __init__(self, days, sign=1, pays=5):
        super().__init__(spaces.Box(0, 1, (2,)), spaces.Box(min(1000 * sign, 0), max(1000 * sign, 0), (1,)), length=days)
        self.observation_space.sample = lambda: np.float32([self.age / days, self.water if self.age else 0])
        self.pays = pays

    def step(self, action):
        self.water = (self.water if self.age else 0) + abs(action[0]) / 1000 / self.length
        obs, _, over, *rest = super().step(action)
        return obs, self.pays * self.length * min(self.water, 0.6) * over - abs(action[0]) / 1000, over, *rest


class InvestInDollars(Invest):
    action_space = spaces.Box(0, 1e4, (1,))

    def act(self, action):
        return super().act(action / 1e4)


@pytest.mark.learning
def test_water_in_litres_is_learned():
    assert score(CRPN("MlpPolicy", DummyVecEnv([lambda: Irrigate(20)] * 4), seed=0).learn(2048), lambda: Irrigate(20), 4) > 40


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize(
    "make",
    [lambda: Irrigate(400), lambda: Irrigate(90, sign=-1), InvestInDollars, lambda: Irrigate(20, pays=0)],
    ids=["after the rollout", "negative", "by degrees", "not found yet"],
)
def test_a_real_range_is_not_narrowed_because_acting_costs_before_it_pays(make):
    model = CRPN("MlpPolicy", make(), seed=0).learn(256 * 14)
    half_range = (model.action_space.high - model.action_space.low).item() / 2
    assert model.policy.unit_scaling.action_radius.item() == half_range and model.policy.log_std.exp() > 0.1 * half_range


@pytest.mark.learning
@pytest.mark.parametrize(("low", "high", "best"), [(-1e4, 0, -1), (-1e9, 1e9, 0), (-1e9, 0, -1), (0, 1e9, 1)])
def test_negative_and_huge_placeholders_are_learned(low, high, best):
    env = bandits(lambda obs, action, rng: follow(obs, action - best, rng), actions=spaces.Box(low, high, (1,)))
    model = CRPN("MlpPolicy", env, seed=0).learn(7168)
    assert np.abs(act(model) - best - 0.7 * GRID).mean() < 0.12


@pytest.mark.parametrize("scale_actions", [False, True])
def test_noise_is_a_share_of_the_range_however_actions_are_scaled(algorithm, scale_actions):
    env = Toy(action_space=spaces.Box(0, np.float32([20, 0.5])))
    model = algorithm("MlpPolicy", env, n_steps=8, noise=0.2, scale_actions=scale_actions).learn(8)
    assert model.policy.log_std.exp().tolist() == pytest.approx([2, 0.05])
