"""The critic's targets and its learning rate."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_crpn import CRPN
from sb3_crpn.estimators.critic import critic_targets
from sb3_crpn.rollouts.batch import Batch, in_time_order


@pytest.mark.parametrize(("gae_lambda", "critic_lambda"), [(0.0, 0.5), (0.8, 0.9), (1.0, 1.0)])
def test_targets_are_sb3s_returns_at_the_longer_lambda(gae_lambda, critic_lambda):
    def filled(trace):
        rng = np.random.default_rng(0)
        buffer = RolloutBuffer(30, spaces.Box(-1, 1), spaces.Discrete(2), "cpu", trace, 0.9, n_envs=3)
        buffer.rewards[:], buffer.values[:] = rng.normal(size=(2, 30, 3))
        buffer.episode_starts[:] = rng.random((30, 3)) < 0.15
        buffer.compute_returns_and_advantage(th.tensor([1.0, 2.0, 3.0]), np.array([False, True, False]))
        return buffer

    buffer = filled(gae_lambda)
    targets = critic_targets(buffer, Batch.from_buffer(buffer).starts)
    np.testing.assert_allclose(targets, in_time_order(filled(critic_lambda).returns), atol=1e-5)


def test_the_rate_falls_within_each_update_and_starts_afresh():
    model = CRPN("MlpPolicy", "CartPole-v1", learning_rate=0.004, n_steps=32, n_critic_updates=4, seed=0)
    rates = []
    model.policy.optimizer.register_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"]))
    model.learn(64)
    assert rates == pytest.approx([0.004, 0.003, 0.002, 0.001] * 2)
