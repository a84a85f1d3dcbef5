"""The critic's targets, its learning rate, and its part in the step."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_crpn import CRPN
from sb3_crpn.algorithms.recipes import CRITICS
from sb3_crpn.critics.value import critic_targets
from sb3_crpn.rollouts.batch import in_time_order
from sb3_crpn.rollouts.rollout import Buffer, Rollout
from tests.helpers import Hook, Toy


@pytest.mark.parametrize(("gae_lambda", "critic_lambda"), [(0.0, 0.5), (0.8, 0.9), (1.0, 1.0)])
def test_targets_are_sb3s_returns_at_the_longer_lambda(gae_lambda, critic_lambda):
    def filled(trace):
        rng = np.random.default_rng(0)
        buffer = Buffer(30, spaces.Box(-1, 1), spaces.Discrete(2), "cpu", trace, 0.9, n_envs=3)
        buffer.rewards[:], buffer.values[:] = rng.normal(size=(2, 30, 3))
        buffer.episode_starts[:] = rng.random((30, 3)) < 0.15
        buffer.compute_returns_and_advantage(th.tensor([1.0, 2.0, 3.0]), np.array([False, True, False]))
        return buffer

    buffer = filled(gae_lambda)
    targets = critic_targets(Rollout.from_buffer(buffer), 0.9, gae_lambda)
    np.testing.assert_allclose(targets, in_time_order(filled(critic_lambda).returns), atol=1e-5)


def test_the_rate_falls_within_each_update_and_starts_afresh():
    model = CRPN("MlpPolicy", "CartPole-v1", learning_rate=0.004, n_steps=32, critic="value", n_critic_updates=4, seed=0)
    rates = []
    model.policy.optimizer.register_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"]))
    model.learn(64)
    assert rates == pytest.approx([0.004, 0.003, 0.002, 0.001] * 2)


@pytest.mark.parametrize("truncate", [False, True])
def test_the_step_uses_the_advantages_of_the_mean_of_the_old_and_new_critic(truncate, monkeypatch):
    env = make_vec_env(lambda: Toy(length=7, truncate=truncate), 3)
    settings = dict(gamma=0.9, gae_lambda=0.8, normalize_advantage=False, normalize_observations=False)
    model = CRPN("MlpPolicy", env, n_steps=10, seed=0, **settings).learn(30)
    old, steps, used = CRPN("MlpPolicy", env, **settings).policy, [], []
    old.load_state_dict(model.policy.state_dict())
    method = CRITICS["value"]
    spy = method._replace(estimator=lambda *args: used.append(-args[1].steps.weights) or method.estimator(*args))
    monkeypatch.setitem(CRITICS, "value", spy)

    def keep(callback):
        found = callback.locals
        following = [info.get("terminal_observation", obs) for info, obs in zip(found["infos"], found["new_obs"], strict=True)]
        steps.append((model._last_obs, found["rewards"], found["dones"], np.array(following)))

    def value(obs):
        return sum(policy.predict_values(policy.obs_to_tensor(obs)[0]) for policy in (old, model.policy)).ravel().tolist()

    model.learn(30, callback=Hook(keep), reset_num_timesteps=False)
    expected = [0.0]
    for obs, rewards, dones, following in reversed(steps):
        surprise = rewards + (0.9 * np.array(value(following)) * (~dones | truncate) - value(obs)) / 2
        expected.insert(0, surprise + 0.9 * 0.8 * ~dones * expected[0])
    np.testing.assert_allclose(used[0], in_time_order(np.array(expected[:-1])), atol=1e-5)
    assert not np.allclose(used[0], in_time_order(model.rollout_buffer.advantages), atol=1e-2)


def test_a_change_of_scale_leaves_the_values_as_they_were():
    scale, obs = [1.0], th.randn(5, 4)
    env = Toy(reward=lambda env, action: scale[0] * env.age)
    model = CRPN("MlpPolicy", env, n_steps=64, critic="value", normalize_observations=False, device="cpu").learn(256)
    before, scale[0], model.lr_schedule = model.policy.predict_values(obs), 20.0, lambda _: 1e-12
    old_std = float(model.policy.unit_scaling.values.std)
    assert th.allclose(model.learn(128).policy.predict_values(obs), before, rtol=1e-3)
    assert model.policy.unit_scaling.values.std > 5 * old_std
