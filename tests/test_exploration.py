"""When exploration noise lasts."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_crpn import CRPN
from sb3_crpn.exploration import Exploration
from tests.helpers import Hook, Toy


def chance_of_holding(correlation, ends=0, rewards=1000, unit=1.0):
    """With an autoregressive feature beside a constant one."""
    rng, obs = np.random.default_rng(0), np.full((1000, 2), 7.0)
    obs[:, 0], replay = rng.normal(size=1000), CRPN("MlpPolicy", Toy(spaces.Box(-np.inf, np.inf, (2,)))).replay_buffer
    following = obs.copy()
    following[:, 0] = correlation * obs[:, 0] + (1 - correlation**2) ** 0.5 * rng.normal(size=1000)
    replay.add(unit * obs, unit * following, 0 * obs, np.arange(1000) < rewards, np.arange(1000) < ends, [{}] * 1000)
    return Exploration.holding(replay, 16).chance


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_noise_lasts_where_a_step_changes_little_whatever_the_units(unit):
    chances = [chance_of_holding(correlation, unit=unit) for correlation in (-0.9, 0.3, 0.5, 0.7, 0.99)]
    assert chances[:2] == [0, 0] and 0.1 < chances[2] < 0.9 and chances[3:] == [1, 1]


def test_noise_lasts_until_episodes_both_end_and_pay():
    assert chance_of_holding(0.9, ends=0) == chance_of_holding(0.9, ends=50, rewards=0) == 1
    assert chance_of_holding(0.9, ends=50, rewards=1) > 0.9 and chance_of_holding(0.9, ends=50) == 0


@pytest.mark.parametrize(
    ("space", "critic", "held"),
    [(spaces.Discrete(4), "action_value", True), (spaces.Discrete(4), "value", False), (None, "action_value", False)],
)
def test_training_noise_is_held_for_a_while_and_predicts_is_not(space, critic, held):
    env = Toy(space, spaces.Box(-1, 1, (1,)), length=10**6, reward=lambda *_: 0.0)
    model, played = CRPN("LinearPolicy", env, n_steps=64, critic=critic, noise=0.5, seed=0).learn(64), []
    predicted = np.array([model.predict(env.reset(seed=0)[0])[0][0] for _ in range(500)])
    model.n_steps = 8000
    hook = Hook(lambda callback: played.append(callback.locals["actions"][0, 0]) or len(played) < 8000)
    model.learn(8000, hook, reset_num_timesteps=False)
    holds = np.diff(np.flatnonzero(np.diff(played)))
    assert [np.mean(holds >= k) for k in (2, 4, 16, 17)] == pytest.approx([held / 2, held / 4, held / 16, 0], abs=0.03)
    assert np.std(played) == pytest.approx(0.5, rel=0.1) and abs(np.corrcoef(predicted[1:], predicted[:-1])[0, 1]) < 0.15
