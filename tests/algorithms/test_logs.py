"""What a run says about itself."""

import math
import warnings

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_crpn import ACRPN, CRPN, REINFORCE
from tests.helpers import Toy, logged


def warned(model, steps):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(steps).learn(steps)
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


@pytest.mark.parametrize("critic", ["value", "action_value"])
def test_entropy_and_the_clipped_share_are_the_rollouts(critic):
    model = ACRPN("LinearPolicy", Toy(), n_steps=2000, critic=critic, n_critic_updates=1, policy_kwargs=dict(log_std_init=0.0))
    (log,) = logged(model, 1)
    assert log["train/entropy"] == pytest.approx(math.log(2 * math.pi * math.e))
    assert log["train/clipped_action_share"] == pytest.approx(0.317, abs=0.03)


def test_the_noise_share_is_high_on_pure_noise_and_low_on_a_clear_signal():
    def share(reward):
        model = ACRPN("MlpPolicy", Toy(length=1, reward=reward), n_steps=512, use_critic=False, seed=0)
        return np.mean([log["train/gradient_noise_share"] for log in logged(model, 2048)])

    assert share(lambda env, _: env.np_random.normal()) > 0.6 and share(lambda _, action: float(action[0])) < 0.15


def test_target_kl_and_ent_coef_follow_schedules_and_the_log_shows_the_bounds():
    seen = []
    settings = dict(
        n_steps=32, critic="value", adaptive_kl=False, target_kl="lin_0.004", ent_coef=lambda left: seen.append(left) or 0.0
    )
    logs = logged(CRPN("MlpPolicy", "CartPole-v1", alpha=0.01, seed=0, **settings), 128)
    assert [log["train/kl_limit"] for log in logs] == pytest.approx([0.003, 0.002, 0.001, 0.001]) and {0.5, 0.25} <= set(seen)
    assert all(log["train/approx_kl"] < log["train/kl_limit"] and not log["train/alpha_at_floor"] for log in logs)
    assert logged(CRPN("MlpPolicy", "CartPole-v1", alpha=1e5, **settings), 32)[0]["train/alpha_at_floor"] == 1


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Toy(reward=lambda *_: 0.0), {}, "No reward has varied"),
        (Toy(reward=lambda *_: -1.0, truncate=True), {}, "No reward has varied"),
        (Toy(), dict(policy_kwargs=dict(log_std_init=5.0)), "Nearly all actions are clipped"),
        (Toy(), dict(policy_kwargs=dict(log_std_init=-6.0), learning_rate=1e-9), "noise has collapsed"),
        (
            DummyVecEnv([lambda n=n: Toy(length=n) for n in (1, 1, 1, 20)]),
            dict(n_steps=None, n_episodes=4),
            "of the simulated",
        ),
    ],
)
def test_a_hopeless_run_warns_once(env, settings, message):
    assert [message in each for each in warned(REINFORCE("MlpPolicy", env, **dict(n_steps=16) | settings), 16 * 11)] == [True]


def test_a_constant_reward_with_episodes_of_different_lengths_is_no_cause_for_warning():
    assert warned(REINFORCE("MlpPolicy", make_vec_env("CartPole-v1", 4, seed=0), n_steps=16), 64 * 11) == []


@pytest.mark.filterwarnings("ignore:The action noise has collapsed")
def test_the_noise_has_a_floor():
    env = Toy(action_space=spaces.Box(-1, 1, (1,)), length=1, reward=lambda _, action: -abs(float(action[0])))
    settings = dict(use_critic=False, adaptive_kl=False, hessian=None, alpha=0.1, target_kl=0.3, seed=0)
    model = ACRPN("MlpPolicy", env, n_steps=32, policy_kwargs=dict(log_std_init=-6.0, net_arch=[]), **settings)
    model.policy.action_net.weight.data.zero_()
    model.policy.action_net.requires_grad_(False)
    assert logged(model, 32 * 15)[-1]["train/std"] == pytest.approx(1e-3, rel=1e-4)
