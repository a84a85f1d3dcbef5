"""When exploration noise lasts."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_crpn import CRPN
from sb3_crpn.critics.holding import noise_should_last
from sb3_crpn.critics.replay import Replay, Rows
from sb3_crpn.critics.returns import CUT_OFF, STEP, TERMINAL
from tests.helpers import Hook, Toy


def replay_of(correlation, ends=0, rewards=1000, unit=1.0):
    """An autoregressive feature beside a constant one. Each episode starts afresh."""
    rng, kinds, obs = np.random.default_rng(0), np.full(1000, STEP), np.full((1000, 2), 7.0)
    kinds[19::20] = np.where(np.arange(50) < ends, TERMINAL, CUT_OFF)
    for t in range(1000):
        kept = correlation * (t % 20 > 0)
        obs[t, 0] = kept * obs[t - 1, 0] + (1 - kept**2) ** 0.5 * rng.normal()
    replay = Replay(spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,)), 2**20)
    replay.extend(Rows(unit * obs, np.zeros((1000, 1)), np.arange(1000) < rewards, kinds))
    return replay


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize(("correlation", "lasts"), [(-0.9, False), (0.4, False), (0.6, True), (0.99, True)])
def test_noise_lasts_where_a_step_changes_little_whatever_the_units(correlation, lasts, unit):
    assert noise_should_last(replay_of(correlation, unit=unit)) == lasts


@pytest.mark.parametrize(("ends", "rewards", "lasts"), [(15, 1000, True), (50, 15, True), (16, 16, False)])
def test_noise_lasts_until_episodes_both_end_and_pay(ends, rewards, lasts):
    assert noise_should_last(replay_of(0.9, ends, rewards)) == lasts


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
