import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.drawn import FAMILIES
from sb3_crpn import CRPN
from sb3_crpn.critics import targets
from sb3_crpn.critics.base import Data
from sb3_crpn.critics.soap import Soap
from sb3_crpn.rollouts.batch import Batch
from tests.helpers import (
    Copy,
    Hook,
    Toy,
    act,
    actor_of,
    bandits,
    follow,
    following_error,
    learned,
    logged,
    same,
    score,
    state_of,
)


def test_returns_are_the_weighted_mean_of_the_n_step_returns():
    rewards, values = np.random.normal(size=(2, 9))
    is_step, goes_on = np.array([[1, 1, 0, 1, 1, 1, 1, 1, 0], [1, 1, 0, 1, 1, 0, 1, 1, 0]])
    returns = targets.lambda_returns(rewards, values, 0.9 * goes_on, 0.7 * is_step)
    values[6] = 0.0  # as seen from the terminal step before it
    for t, end in {0: 2, 1: 2, 3: 6, 4: 6, 5: 6, 6: 8, 7: 8}.items():
        n_step = [sum(0.9**k * rewards[t + k] for k in range(n)) + 0.9**n * values[t + n] for n in range(1, end - t + 1)]
        shares = np.append(0.3 * 0.7 ** np.arange(end - t - 1), 0.7 ** (end - t - 1))
        assert returns[t] == pytest.approx(shares @ n_step)


def test_gamma_is_the_discount_in_use_typed_or_not_and_is_logged(monkeypatch, few_states):
    discounts, real = set(), targets.lambda_returns
    monkeypatch.setattr(targets, "lambda_returns", lambda *args: discounts.add(args[2].max()) or real(*args))
    plain = CRPN("MlpPolicy", Toy(truncate=True), n_steps=16, seed=0)
    assert {log["train/gamma"] for log in logged(plain, 32)} == {plain.gamma} == {max(discounts)}
    assert same(
        state_of(plain), state_of(CRPN("MlpPolicy", Toy(truncate=True), n_steps=16, gamma=plain.gamma, seed=0).learn(32))
    )


@pytest.mark.learning
def test_an_update_needs_only_the_replay():
    model = CRPN("MlpPolicy", bandits(), seed=0)
    obs, actions = np.random.uniform(-1, 1, (2, 2048, 1)).astype(np.float32)
    model.replay_buffer.add(obs, obs, actions, follow(obs.T, actions.T, None), np.ones(2048), [{}] * 2048)
    steps = Batch(
        *(th.as_tensor(each[-256:], device=model.device) for each in (obs, actions)), np.ones(256, bool), np.zeros(256)
    )
    for _ in range(32):
        model._update(actor_of(model), Data(steps, model._normalization(), replay=model.replay_buffer), model._settings())
    assert model.num_timesteps == 0 and following_error(model) < 0.1


@pytest.mark.learning
@pytest.mark.parametrize(("truncate", "value"), [(True, 2.0), (False, 1.0)])
def test_values_are_bootstrapped_at_a_time_limit_only(truncate, value):
    env = Toy(length=1, reward=lambda env, _: 1 + env.np_random.normal(0, 0.02), truncate=truncate)
    model = CRPN("MlpPolicy", env, gamma=0.5, seed=0).learn(2048)
    assert model.rollout_buffer.values.mean() == pytest.approx(value, abs=0.1)


@pytest.mark.learning
def test_training_resumes_gently_without_the_replay(tmp_path):
    learned(Copy, 3584).save(tmp_path / "model")
    model = CRPN.load(tmp_path / "model", make_vec_env(Copy, 8))
    before = score(model, Copy)
    assert max(log["train/approx_kl"] for log in logged(model, 512)) < 0.011
    assert score(model, Copy) > before - 0.01 > -0.05


def test_the_first_steps_are_the_smaller_the_more_the_policy_has_to_lose(few_states):
    def first_limit(gain):
        model = CRPN("LinearPolicy", Toy(length=99, truncate=True), n_steps=512, n_critic_updates=1, noise=0.1, seed=0)
        model.policy.action_net.weight.data += gain
        return logged(model, 1)[0]["train/kl_limit"]

    new, touched, skilled, expert = map(first_limit, (0, 0.002, 0.02, 0.5))
    assert new == pytest.approx(touched, rel=0.05) and touched > 2 * skilled and skilled > 5 * expert


def test_the_size_of_a_step_does_not_depend_on_how_episodes_end(few_states):
    def limits(truncate):
        return [log["train/kl_limit"] for log in logged(CRPN("MlpPolicy", Toy(truncate=truncate), noise=0.1, seed=0), 512)]

    assert limits(True) == limits(False)


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize("offset", [-1000, 1000])
def test_a_constant_in_the_rewards_does_not_hold_an_endless_task_back(offset):
    env = Toy(reward=lambda env, action: offset - (action[0] - 0.5) ** 2, truncate=True)
    model = CRPN("MlpPolicy", env, seed=0).learn(6144)
    assert model.predict(np.zeros(4), deterministic=True)[0][0] == pytest.approx(0.5, abs=0.1)


@pytest.mark.slow
@pytest.mark.learning
def test_rewards_that_a_callback_rewrites_soon_outvote_the_old_ones():
    def flip(callback):
        buffer = callback.model.rollout_buffer
        buffer.rewards[:] = -((buffer.actions.clip(-1, 1)[..., 0] + buffer.observations[..., 0]) ** 2)

    model = CRPN("MlpPolicy", make_vec_env(Copy, 8), averaging=0, seed=0).learn(8192)  # an average follows later
    model.learn(7168, Hook(rollout_end=flip), reset_num_timesteps=False)
    assert score(model, lambda: Copy(gain=-1.0)) > -0.05


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize("actions", [None, gym.spaces.Discrete(2)], ids=str)
def test_a_task_that_changes_to_far_smaller_rewards_is_learned_anew_and_its_steps_are_kept(actions, tmp_path):
    stage = dict(sign=1, scale=1.0)

    def pay(obs, action, rng):
        return -stage["scale"] * ((action[0] if actions is None else action - 0.5) - stage["sign"] * 0.7 * obs[0]) ** 2

    model = CRPN("MlpPolicy", bandits(pay, actions=actions), seed=0).learn(4096)
    stage.update(sign=-1, scale=1e-3)
    found = act(model.learn(10_240, reset_num_timesteps=False), np.float32([[-0.7], [0.7]])).ravel()
    assert found == pytest.approx([0.49, -0.49] if actions is None else [1, 0], abs=0.1)
    model.save_replay_buffer(tmp_path / "replay")
    model.load_replay_buffer(tmp_path / "replay")
    assert model.replay_buffer.size() == 14_336


@pytest.mark.learning
def test_a_season_that_the_observation_shows_is_not_forgotten_in_the_next():
    clock = itertools.count()

    def pay(obs, action, rng):
        price, gain = (50, 0.7) if obs[0] else (1, -0.7)
        return price * (1 - (action[0] - gain * obs[1]) ** 2)

    env = bandits(pay, lambda rng: np.float32([next(clock) < 3072, rng.uniform(-1, 1)]), gym.spaces.Box(-1, 1, (2,)))
    model = CRPN("MlpPolicy", env, seed=0).learn(6144)
    assert act(model, np.float32([[1, -0.7], [1, 0.7]])).ravel() == pytest.approx([-0.49, 0.49], abs=0.2)


@pytest.mark.learning
@pytest.mark.parametrize(("family", "draw"), [("plant", 3), ("runaway", 2)])
def test_the_defaults_hold_a_state_that_nothing_bounds(family, draw):
    task = FAMILIES[family](draw)
    model = CRPN("MlpPolicy", FAMILIES[family](draw), seed=0).learn(task.steps)
    assert task.score(lambda obs: act(model, obs)) > 0.8


@pytest.mark.learning
def test_the_higher_of_two_peaks_is_played():
    def pay(obs, action, rng):
        at = action[0] * np.sign(obs[0])
        return np.exp(-(((at - 0.7) / 0.2) ** 2)) + 0.5 * np.exp(-(((at + 0.7) / 0.2) ** 2))

    model = CRPN("MlpPolicy", bandits(pay, lambda rng: np.float32([rng.choice([-1, 1])])), seed=0).learn(5120)
    assert act(model, np.float32([[-1], [1]])).ravel() == pytest.approx([-0.7, 0.7], abs=0.1)


@pytest.mark.slow
@pytest.mark.learning
def test_the_defaults_swing_the_pendulum_up():
    model = CRPN("MlpPolicy", make_vec_env("Pendulum-v1", 4), seed=0).learn(12_000)
    assert score(model, lambda: gym.make("Pendulum-v1"), 12) > -300


def test_the_optimizer_is_adamw_in_the_kronecker_eigenbasis_written_out():
    layer = th.nn.Linear(3, 2, bias=False)
    soap, weight = Soap(layer), layer.weight.detach().double().numpy().ravel()
    basis, (first, second), left, right = np.eye(6), np.zeros((2, 6)), 0, 0
    for t in range(1, 73):
        gradient = np.array([[1, 1], [0, 1]]) @ np.random.normal(size=(2, 3)) @ np.tril(np.ones((3, 3)))
        soap.step((th.tensor(gradient).float(),), 0.1)
        if t % 4 == 0:
            left, right = 0.95 * left + gradient @ gradient.T, 0.95 * right + gradient.T @ gradient
        if t % 32 == 0:
            old, basis = basis, np.kron(np.linalg.eigh(left)[1], np.linalg.eigh(right)[1])
            first, second = basis.T @ old @ first, (basis.T @ old) ** 2 @ second
        rotated = basis.T @ gradient.ravel()
        first, second = 0.8 * first + 0.2 * rotated, 0.98 * second + 0.02 * rotated**2
        weight = 0.999 * weight - 0.1 * basis @ (first / (1 - 0.8**t) / np.sqrt(second / (1 - 0.98**t)))
    np.testing.assert_allclose(layer.weight.detach().ravel(), weight, atol=1e-4)


def test_the_logged_learning_rate_is_the_one_that_eases_as_the_replay_grows(monkeypatch):
    monkeypatch.setattr("sb3_crpn.critics.schedule.MATURE_STEPS", 64)
    model = CRPN("MlpPolicy", Toy(), learning_rate=0.01, n_steps=32)
    rates = [log["train/learning_rate"] for log in logged(model, 128)]
    assert rates[0] == 0.01 and rates[-1] == pytest.approx(0.01 * (64 / 128) ** 0.5)
