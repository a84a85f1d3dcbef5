import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_crpn import CRPN
from sb3_crpn.critics import examples
from sb3_crpn.critics.returns import CUT_OFF, STEP, TERMINAL, lambda_returns
from sb3_crpn.critics.soap import Soap
from tests.helpers import Copy, Hook, Toy, learned, logged, score


class Counter(Toy):
    """Observes 100 times its age, and pays 1,000 times that age."""

    def __init__(self, truncate=True):
        super().__init__(spaces.Box(0, 1e4, (1,)), length=5, reward=lambda env, _: 1e3 * env.age, truncate=truncate)
        self.observation_space.sample = lambda: np.float32([100 * self.age])


def test_returns_are_the_weighted_mean_of_the_n_step_returns():
    rewards, values = np.random.normal(size=(2, 1, 9))
    kinds = np.array([[STEP, STEP, CUT_OFF, STEP, STEP, TERMINAL, STEP, STEP, STEP]])
    returns = lambda_returns(rewards, values, kinds, gamma=0.9, traces=np.full((1, 9), 0.7))[0]
    values[0, 6] = 0.0  # as seen from the terminal step before it
    for t, end in {0: 2, 1: 2, 3: 6, 4: 6, 5: 6, 6: 8, 7: 8}.items():
        n_step = [sum(0.9**k * rewards[0, t + k] for k in range(n)) + 0.9**n * values[0, t + n] for n in range(1, end - t + 1)]
        shares = np.append(0.3 * 0.7 ** np.arange(end - t - 1), 0.7 ** (end - t - 1))
        assert returns[t] == pytest.approx(shares @ n_step)


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
@pytest.mark.parametrize("truncate", [False, True])
def test_the_replay_holds_the_environments_own_steps_and_what_followed_each_cut_off(wrap, truncate):
    model = CRPN("MlpPolicy", wrap(make_vec_env(lambda: Counter(truncate), 2)), n_steps=7, seed=0).learn(14)
    rows = model.replay_buffer.contents()
    ages = [0, 1, 2, 3, 4, *[5] * truncate, 0, 1, 2] * 2
    kinds = [STEP] * 4 + ([STEP, CUT_OFF] if truncate else [TERMINAL]) + [STEP, STEP, CUT_OFF]
    assert rows["kinds"].tolist() == kinds * 2
    np.testing.assert_allclose(rows["obs"][:, 0], 100 * np.array(ages), atol=1e-3)
    np.testing.assert_allclose(rows["rewards"], 1e3 * (np.array(ages) + 1) * (rows["kinds"] != CUT_OFF), rtol=1e-5)


def test_frames_that_are_stacked_after_vec_normalize_train():
    model = CRPN("MlpPolicy", VecFrameStack(VecNormalize(make_vec_env(Counter, 2)), 3), n_steps=7).learn(28)
    assert model._n_updates == 2 and model.replay_buffer.contents()["obs"].shape[1] == 3


@pytest.mark.parametrize(("truncate", "value"), [(True, 2.0), (False, 1.0)])
def test_values_are_bootstrapped_at_a_time_limit_only(truncate, value):
    env = Toy(length=1, reward=lambda env, _: 1 + env.np_random.normal(0, 0.1), truncate=truncate)
    model = CRPN("MlpPolicy", env, n_steps=128, gamma=0.5, n_critic_updates=32, hessian=None, seed=0).learn(128 * 14)
    assert model.rollout_buffer.values.mean() == pytest.approx(value, abs=0.1)


def test_the_replay_stays_within_its_limit_and_keeps_the_latest_steps():
    model = CRPN("MlpPolicy", Toy(reward=lambda env, _: env.total), n_steps=200, max_replay_bytes=3000, hessian=None).learn(
        400
    )
    assert 2900 < sum(array.nbytes for array in model.replay_buffer.rows[:4]) <= 3000
    assert model.replay_buffer.contents()["rewards"][-3:].tolist() == [398, 399, 400]
    with pytest.raises(ValueError, match="max_replay_bytes"):
        CRPN("MlpPolicy", Toy(), max_replay_bytes=100)


def test_the_replay_is_saved_apart_and_checked_when_loaded(tmp_path):
    model, file = CRPN("MlpPolicy", Toy(), n_steps=16).learn(32), io.BytesIO()
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    loaded = CRPN.load(tmp_path / "model")
    assert loaded.replay_buffer.size() == 0
    loaded.load_replay_buffer(tmp_path / "replay")
    np.testing.assert_equal(loaded.replay_buffer.contents(), model.replay_buffer.contents())
    with pytest.raises(ValueError, match="shapes"):
        CRPN("MlpPolicy", "Pendulum-v1").load_replay_buffer(tmp_path / "replay")
    with pytest.warns(UserWarning, match="Nothing was saved"):
        CRPN("MlpPolicy", "CartPole-v1", critic="value").save_replay_buffer(file)


def test_training_resumes_gently_without_the_replay(tmp_path):
    learned(Copy, 3072).save(tmp_path / "model")
    model = CRPN.load(tmp_path / "model", make_vec_env(Copy, 8))
    before = score(model, Copy)
    assert max(log["train/approx_kl"] for log in logged(model, 512)) < 0.011 and score(model, Copy) > before - 0.01 > -0.05


@pytest.mark.parametrize(("truncate", "limit"), [(True, 1.4), (False, 0.7)])
def test_the_kl_limit_starts_lower_for_a_policy_that_was_trained_elsewhere_and_where_episodes_end(truncate, limit):
    settings = dict(n_steps=3000, n_critic_updates=1, normalize_observations=False, noise=0.1)
    fresh, cloned = (CRPN("MlpPolicy", Toy(length=3000, truncate=truncate), **settings) for _ in range(2))
    cloned.policy.action_net.weight.data *= 2
    limits, rows = [logged(each, 1)[0]["train/kl_limit"] for each in (fresh, cloned)], 3000 + truncate
    assert limits == pytest.approx([limit * (rows / 4096) ** 2, limit * (rows / 40_960) ** 4])


@pytest.mark.parametrize(
    ("truncate", "trained", "gamma", "horizon"),
    [(True, False, "auto", 21), (False, False, "auto", 25), (False, True, "auto", 200), (True, False, 0.99, 100)],
)
def test_only_a_new_policys_default_horizon_starts_short(truncate, trained, gamma, horizon, monkeypatch):
    gammas = set()
    monkeypatch.setattr(examples, "lambda_returns", lambda *args: gammas.add(args[3]) or lambda_returns(*args))
    model = CRPN("MlpPolicy", Toy(truncate=truncate), n_steps=1000, n_critic_updates=1, gamma=gamma)
    model.policy.action_net.weight.data *= 1 + trained
    model.learn(1)
    assert list(gammas) == pytest.approx([1 - 1 / horizon])


@pytest.mark.parametrize("offset", [-1000, 1000])
def test_a_constant_in_the_rewards_does_not_hold_an_endless_task_back(offset):
    env = Toy(reward=lambda env, action: offset - (action[0] - 0.5) ** 2, truncate=True)
    model = CRPN("MlpPolicy", env, n_critic_updates=16, hessian=None, seed=0).learn(5120)
    assert model.predict(np.zeros(4), deterministic=True)[0][0] == pytest.approx(0.5, abs=0.2)


def test_rewards_that_a_callback_rewrites_soon_outvote_the_old_ones():
    def flip(callback):
        buffer = callback.model.rollout_buffer
        buffer.rewards[:] = -((buffer.actions.clip(-1, 1)[..., 0] + buffer.observations[..., 0]) ** 2)

    model = CRPN("MlpPolicy", make_vec_env(Copy, 8), averaging=0, seed=0).learn(8192)  # an average follows later
    model.learn(4096, Hook(rollout_end=flip), reset_num_timesteps=False)
    assert score(model, lambda: Copy(gain=-1.0)) > -0.05


def test_a_thousand_environments_earn_the_critic_no_more_work_than_a_few_hundred():
    def steps_taken(n_envs):
        model = CRPN("MlpPolicy", make_vec_env(Copy, n_envs), n_steps=8, n_critic_updates=2, hessian=None).learn(1)
        return model.get_parameters()["_parts"]["critic"]["optimizer"]["count"]

    assert steps_taken(1000) == steps_taken(256) == 16


def test_the_defaults_swing_the_pendulum_up():
    model = CRPN("MlpPolicy", make_vec_env("Pendulum-v1", 4), seed=0).learn(12_000)
    assert score(model, lambda: gym.make("Pendulum-v1"), 12) > -300


def test_the_optimizer_is_adamw_in_the_kronecker_eigenbasis_written_out():
    layer = th.nn.Linear(3, 2, bias=False)
    soap, weight = Soap(layer), layer.weight.detach().double().numpy().ravel()
    basis, (first, second), left, right = np.eye(6), np.zeros((2, 6)), 0, 0
    for t in range(1, 41):
        gradient = np.array([[1, 1], [0, 1]]) @ np.random.normal(size=(2, 3)) @ np.tril(np.ones((3, 3)))
        soap.step((th.tensor(gradient).float(),), 0.1)
        left, right = 0.95 * left + gradient @ gradient.T, 0.95 * right + gradient.T @ gradient
        if t % 16 == 0:
            old, basis = basis, np.kron(np.linalg.eigh(left)[1], np.linalg.eigh(right)[1])
            first, second = basis.T @ old @ first, (basis.T @ old) ** 2 @ second
        rotated = basis.T @ gradient.ravel()
        first, second = 0.9 * first + 0.1 * rotated, 0.99 * second + 0.01 * rotated**2
        weight = 0.999 * weight - 0.1 * basis @ (first / (1 - 0.9**t) / np.sqrt(second / (1 - 0.99**t)))
    np.testing.assert_allclose(layer.weight.detach().ravel(), weight, atol=1e-4)


def test_the_logged_learning_rate_is_the_one_that_eases_as_the_replay_grows(monkeypatch):
    monkeypatch.setattr("sb3_crpn.critics.action_value.MATURE_STEPS", 64)
    model = CRPN("MlpPolicy", Toy(), learning_rate=0.01, n_steps=32)
    rates = [log["train/learning_rate"] for log in logged(model, 128)]
    assert rates[0] == 0.01 and rates[-1] == pytest.approx(0.01 * (64 / 128) ** 0.5)
