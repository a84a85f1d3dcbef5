"""Observations and actions in any units, and what a move of the statistics may do to the policy."""

import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_crpn import CRPN, REINFORCE
from tests.helpers import GRID, Copy, Toy, act, bandits, follow, learned, logged, score, steps_of

CRITICS = pytest.mark.parametrize("settings", [{}, dict(critic="value")], ids=["action_value", "value"])


@pytest.mark.learning
@CRITICS
@pytest.mark.parametrize(("unit", "offset"), [(1e-8, 0.0), (1e6, 1e8)])
def test_features_of_any_size_are_learned(settings, unit, offset):
    env = partial(Copy, unit=unit, offset=offset)
    assert score(learned(env, 3072, **settings), env) > -0.05


@pytest.mark.slow
@pytest.mark.learning
@CRITICS
@pytest.mark.parametrize(("bound", "gain"), [(100, 1), (1e4, 1), (500, 500)])
def test_wide_bounds_are_learned_whether_they_are_placeholders_or_real(settings, bound, gain):
    env = partial(Copy, low=-bound, high=bound, gain=gain)
    assert score(learned(env, 5120, **settings), env) > -0.05


@pytest.mark.learning
def test_large_features_are_learned_by_a_network_that_does_not_saturate():
    env = partial(Copy, unit=1e3, offset=1e4)
    model = CRPN("MlpPolicy", DummyVecEnv([env] * 8), policy_kwargs=dict(activation_fn=th.nn.ReLU), seed=0)
    assert score(model.learn(3072), env) > -0.05


def test_narrower_units_leave_what_the_policy_does_as_it_was(few_states):
    model = CRPN("MlpPolicy", Toy(spaces.Box(0.2, 0.3, (4,))), n_steps=64, alpha=1e12, noise=0.9, seed=0)
    model.policy.action_net.weight.data.normal_(0, 0.01)
    obs = np.random.uniform(0.2, 0.3, (9, 4))
    before = act(model, obs)
    assert model.learn(64).policy.unit_scaling.observations[0].scale.max() < 0.05
    np.testing.assert_allclose(act(model, obs), before, atol=1e-5)


def test_a_faint_noise_on_a_wide_range_is_kept_with_a_warning():
    with pytest.warns(UserWarning, match="log_std_init"):
        model = CRPN("MlpPolicy", Copy(low=-2500, high=2500), policy_kwargs=dict(log_std_init=0))
    assert model.policy.log_std.item() == 0


@pytest.mark.parametrize("when", [5, 700])
def test_one_outlying_frame_hardly_moves_the_statistics(when):
    env = Toy()
    sample = env.observation_space.sample
    env.observation_space.sample = lambda: sample() + np.float32(1e6 * (env.total == when))
    moments = CRPN("MlpPolicy", env, n_steps=256, n_critic_updates=1, seed=0).learn(1024).policy.unit_scaling.observations[0]
    assert moments.mean.abs().max() < 0.1 and moments.std.max() < 0.7 and moments.scale.max() < 0.7


def cloned(algorithm, epochs=100, **settings):
    model = algorithm("MlpPolicy", "CartPole-v1", n_steps=512, seed=0, device="cpu", **settings)
    obs = th.randn(512, 4) * th.tensor([0.5, 0.5, 0.05, 0.5])
    expert, optimizer = (obs @ th.tensor([0.1, 0.5, 10.0, 1.5]) > 0).long(), th.optim.Adam(model.policy.parameters(), 3e-3)
    for _ in range(epochs):
        optimizer.zero_grad()
        (-model.policy.evaluate_actions(obs, expert)[1].mean()).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize(
    ("algorithm", "settings", "limit"),
    [
        (CRPN, dict(critic="value", target_kl=0.004), 0.004),
        (CRPN, dict(critic="value", target_kl=None, alpha=1e9), 0.031),
        (REINFORCE, dict(learning_rate=1e-9), 0.031),
    ],
)
def test_the_whole_update_of_a_cloned_policy_is_within_the_limit(algorithm, settings, limit):
    """With no limit of the step's, the first update has two moves, of 0.005 and 0.01, whose roots add up."""
    model, old = cloned(algorithm, **settings), algorithm("MlpPolicy", "CartPole-v1", device="cpu").policy
    for _ in range(3):
        old.load_state_dict(model.policy.state_dict())
        (log,) = logged(model, 1, reset_num_timesteps=False)
        pair = (policy.get_distribution(steps_of(model).obs).distribution for policy in (old, model.policy))
        kl = th.distributions.kl_divergence(*pair).mean().item()
        assert kl < limit and log["train/approx_kl"] == pytest.approx(kl, rel=0.01)
    assert (model.policy.unit_scaling.observations[0].scale < 1).any()
    assert score(model, lambda: gym.make("CartPole-v1"), 4) > 400


@pytest.mark.learning
def test_under_the_action_value_critic_a_cloned_policy_survives_the_move_of_its_units():
    model = cloned(CRPN, 400, n_critic_updates=1).learn(1)
    model.learn(4096, reset_num_timesteps=False)
    assert score(model, lambda: gym.make("CartPole-v1"), 4) > 400


def test_ppos_values_survive_updates_in_which_the_critic_hardly_learns():
    ppo = PPO("MlpPolicy", "CartPole-v1", n_steps=256, seed=0, device="cpu").learn(512)
    model = CRPN("MlpPolicy", "CartPole-v1", 1e-9, 128, critic="value", normalize_observations=False, device="cpu")
    model.policy.load_state_dict(ppo.policy.state_dict(), strict=False)
    obs = th.randn(5, 4) / 10
    assert th.allclose(model.learn(384).policy.predict_values(obs), ppo.policy.predict_values(obs), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize("low", [0, 5])
def test_a_placeholder_on_one_side_is_learned(low):
    env = bandits(lambda obs, action, rng: follow(obs, action - low - 1, rng), actions=spaces.Box(low, 1e4, (1,)))
    model = CRPN("MlpPolicy", env, seed=0).learn(7168)
    assert np.abs(act(model) - low - 1 - 0.7 * GRID).mean() < 0.12
    assert (
        CRPN("MlpPolicy", Toy(action_space=spaces.Box(low, 1e30, (1,)))).predict(np.zeros(4), deterministic=True)[0] == low + 1
    )


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize("quiet_steps", [0, 1500])
def test_a_wide_range_that_is_seldom_needed_is_not_lost(quiet_steps):
    """The demand is 10, or 800 on a fifth of the days, if only after the first ones."""
    clock = itertools.count()
    env = bandits(
        lambda obs, action, rng: -abs(action[0] - (800 if obs[0] else 10)),
        lambda rng: np.float32([next(clock) > quiet_steps and rng.random() < 0.2]),
        actions=spaces.Box(0, 1000, (1,)),
    )
    model = CRPN("MlpPolicy", env, seed=0).learn(20_480 if quiet_steps else 8192)
    assert act(model, np.float32([[0], [1]])).ravel() == pytest.approx([10, 800], abs=60)


@pytest.mark.slow
@pytest.mark.learning
def test_a_weak_action_reaches_its_optimum_beside_a_strong_and_a_pinned_one():
    box = spaces.Box(np.float32([-1, -1, 230]), np.float32([1, 1, 230]))
    env = bandits(lambda obs, action, rng: -((action[:2] - 0.7) ** 2) @ [1, 0.02], actions=box)
    assert act(CRPN("MlpPolicy", env, seed=0).learn(12_288)).mean(0) == pytest.approx([0.7, 0.7, 230], abs=0.12)
