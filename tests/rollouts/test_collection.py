import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_crpn import CRPN, REINFORCE
from sb3_crpn.estimators.score import standardize
from sb3_crpn.rollouts.batch import Batch
from sb3_crpn.rollouts.rollout import Rollout
from tests.helpers import Hook, Toy, actor_vector, same, state_of

pytestmark = pytest.mark.usefixtures("few_states")


class Stamped(Toy):
    """Observes its age and how often the model has been updated."""

    def __init__(self, length, clock):
        super().__init__(spaces.Box(0, 1e6, (3,)), length=length)
        self.observation_space.sample = lambda: np.array([self.age, self.length, clock()], dtype=np.float32)


def test_default_batch_is_shared_among_environments(algorithm):
    assert [algorithm("MlpPolicy", make_vec_env(Toy, n), discount_from_start=False).n_steps for n in (1, 8, 100)] == [
        1024,
        128,
        16,
    ]
    assert [CRPN("MlpPolicy", make_vec_env(Toy, n)).n_steps for n in (1, 8, 100)] == [256, 32, 8]


def test_buffer_matches_sb3s_own_computation():
    model = CRPN("MlpPolicy", make_vec_env(lambda: Toy(length=5, truncate=True), 3), n_steps=13, seed=0).learn(39)
    reference, checked = copy.deepcopy(model.rollout_buffer), []
    reference.reset()

    def step(callback):
        names = callback.locals
        rewards = names["rewards"].copy()
        for env in names["dones"].nonzero()[0]:
            last = model.policy.obs_to_tensor(names["infos"][env]["terminal_observation"])[0]
            rewards[env] += model.gamma * model.policy.predict_values(last).item()
        assert all(name in names for name in ("clipped_actions", "new_obs", "n_steps", "obs_tensor", "rollout_buffer", "env"))
        assert names["obs_tensor"].shape == (3, 4)
        reference.add(
            model._last_obs, names["actions"], rewards, model._last_episode_starts, names["values"], names["log_probs"]
        )

    def rollout_end(callback):
        reference.compute_returns_and_advantage(callback.locals["values"], callback.locals["dones"])
        for name in ("observations", "actions", "episode_starts", "values", "log_probs", "advantages", "returns"):
            np.testing.assert_allclose(getattr(model.rollout_buffer, name), getattr(reference, name), atol=1e-4)
        np.testing.assert_allclose(callback.locals["log_probs"].cpu(), reference.log_probs[-1], atol=1e-5)
        checked.append(callback.n_calls)

    model.learn(39, [Hook(step, rollout_end)], reset_num_timesteps=False)
    assert checked == [13]


@pytest.mark.parametrize("interruption", [None, "callback", "ctrl-c"])
def test_episodes_are_whole_from_one_policy_and_by_quota(algorithm, interruption):
    env = DummyVecEnv([lambda n=n: Stamped(n, lambda: model._n_updates) for n in (2, 5, 11)])
    model, batches = algorithm("LinearPolicy", env, n_episodes=7, seed=0), []

    def step(callback):
        if callback.n_calls == 30 and interruption == "ctrl-c":
            raise KeyboardInterrupt
        return not (callback.n_calls == 30 and interruption)

    def rollout_end(callback):
        ages, lengths, stamps = model.rollout_buffer.observations[:, 0].T
        assert ages.tolist() == [age for length in (2, 2, 2, 5, 5, 11, 11) for age in range(length)]
        assert (stamps[ages > 0] == model._n_updates).all() and lengths[0] == 2
        batches.append(model.rollout_buffer.episode_starts.sum())

    hook = Hook(step, rollout_end)
    try:
        model.learn(200, hook)
    except KeyboardInterrupt:
        assert interruption == "ctrl-c"
    model.learn(200, hook, reset_num_timesteps=False)
    assert len(batches) >= 3 and set(batches) == {7}
    assert model.num_timesteps == sum(each.total for each in env.envs) == 3 * hook.n_calls


def test_monitor_sees_every_step_of_whole_episode_batches():
    env = make_vec_env("CartPole-v1", 3, seed=0)
    model = REINFORCE("MlpPolicy", env, n_episodes=4, seed=0).learn(600)
    assert sum(sum(each.episode_lengths) + len(each.rewards) for each in env.envs) == model.num_timesteps


def test_a_stop_in_mid_rollout_keeps_the_last_observation_in_step_with_the_environment(algorithm):
    model = algorithm("MlpPolicy", Stamped(100, lambda: 0), n_steps=8)
    before = state_of(model)
    model.learn(100, Hook(lambda callback: callback.n_calls < 3))
    assert same(before, state_of(model))
    model.learn(5, reset_num_timesteps=False)
    assert model.rollout_buffer.observations[:, 0, 0].tolist() == list(range(8))


def test_a_stopped_rollout_is_cut_where_the_environment_is_reset():
    model = CRPN("MlpPolicy", Stamped(100, lambda: 0), n_steps=8, critic="value")
    rollout = Rollout.from_buffer(model.learn(100, Hook(lambda callback: callback.n_calls < 3)).learn(5).rollout_buffer)
    assert rollout.cut_offs.places.tolist() == [2, 7] and rollout.cut_offs.obs[:, 0].tolist() == [3, 5]


def test_an_endless_episode_is_an_error_at_the_cap(algorithm):
    model = algorithm("MlpPolicy", Toy(length=np.inf), n_episodes=2, max_episode_steps=50)
    with pytest.raises(ValueError, match=r"max_episode_steps=50.*TimeLimit.*n_steps"):
        model.learn(10)
    assert model.num_timesteps == 50


@pytest.mark.parametrize("sampling", [dict(n_steps=6), dict(n_episodes=2)])
@pytest.mark.parametrize(("algorithm", "kwargs"), [(CRPN, dict(use_critic=False)), (CRPN, {}), (REINFORCE, {})])
def test_nothing_is_bootstrapped_from_an_untrained_value_head(algorithm, kwargs, sampling):
    model = algorithm("MlpPolicy", Toy(length=3, truncate=True, reward=lambda *_: 1.0), gamma=1, **kwargs, **sampling)
    model.gae_lambda = 1.0
    th.nn.init.constant_(model.policy.value_net.bias, 100.0)
    assert model.learn(6).rollout_buffer.returns.ravel().tolist() == [3, 2, 1, 3, 2, 1]


def test_whole_episodes_bootstrap_at_their_own_last_steps():
    env = DummyVecEnv([lambda n=n: Toy(length=n, truncate=n == 3, reward=lambda *_: 1.0) for n in (2, 3)])
    model = CRPN("MlpPolicy", env, n_episodes=4, gamma=1, gae_lambda=1).learn(1)
    model.policy.predict_values = lambda obs, real=model.policy.predict_values: 0 * real(obs) + 10
    assert model.learn(1).rollout_buffer.returns.ravel().tolist() == [2, 1, 2, 1, 13, 12, 11, 13, 12, 11]


def test_per_episode_standardization():
    batch = Batch(th.zeros(6, 1), th.zeros(6), np.array([1, 0, 1, 1, 0, 0], dtype=bool), np.array([1.0, 3, 9, 5, 5, 5]))
    assert standardize(batch, per_episode=True).weights.tolist() == [-1, 1, 0, 0, 0, 0]


class Faulty(Toy):
    def __init__(self, fault, at):
        super().__init__(length=7, truncate=True)
        self.fault, self.at = fault, at

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if self.total == self.at:
            obs, reward = (obs, np.nan) if self.fault == "reward" else (obs + np.inf, reward)
        return obs, reward, *rest


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize(
    ("fault", "at", "normalize"), [(f, 20, n) for f in ("reward", "observation") for n in (0, 1)] + [("observation", 21, 0)]
)
def test_a_non_finite_sample_is_named_and_harms_nothing(algorithm, fault, at, normalize, tmp_path):
    env = DummyVecEnv([Toy, lambda: Faulty(fault, at)])
    env = VecNormalize(env) if normalize else env
    model = algorithm("MlpPolicy", env, n_steps=16, seed=0).learn(32)
    before, statistics = state_of(model), copy.deepcopy((env.obs_rms.mean, env.ret_rms.var)) if normalize else None
    with pytest.raises(ValueError, match=rf"{fault} \((nan|inf)\) from environment 1 at step {2 * at}\b"):
        model.learn(32, reset_num_timesteps=False)
    if normalize:
        np.testing.assert_equal((env.obs_rms.mean, env.ret_rms.var), statistics)
    model.save(tmp_path / "model")
    assert same(before, state_of(algorithm.load(tmp_path / "model")))
    assert all(tensor.isfinite().all() for tensor in state_of(model.learn(32, reset_num_timesteps=False)))


def test_a_non_finite_first_observation_is_named(algorithm):
    env = Toy()
    env.observation_space.sample = lambda: np.full(4, np.nan, dtype=np.float32)
    with pytest.raises(ValueError, match=r"observation \(nan\) from environment 0 at step 0"):
        algorithm("MlpPolicy", env).learn(1)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("sampling", [dict(n_steps=12), dict(n_episodes=3)])
def test_dones_of_any_type_train_as_boolean_ones(algorithm, dtype, sampling):
    class Retyped(DummyVecEnv):
        def step_wait(self):
            obs, rewards, dones, infos = super().step_wait()
            return obs, rewards, dones.astype(dtype), infos

    envs = (kind([Toy, lambda: Toy(length=5, truncate=True)]) for kind in (DummyVecEnv, Retyped))
    assert same(*(state_of(algorithm("MlpPolicy", env, seed=0, **sampling).learn(48)) for env in envs))


@pytest.mark.parametrize("policy", ["MlpPolicy", "SoftmaxMlpPolicy"])
def test_an_environment_that_reseeds_the_global_generators_does_not_freeze_exploration(policy):
    class Reseeding(Toy):
        def reset(self, **kwargs):
            np.random.seed(3), th.manual_seed(3)
            return np.zeros(4, np.float32), super().reset(**kwargs)[1]

    buffer = CRPN(policy, Reseeding(length=1), n_steps=32).learn(32).rollout_buffer
    assert len(np.unique(buffer.actions)) == 64


@pytest.mark.parametrize("space", [None, spaces.Discrete(3), spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(2))])
def test_a_callback_may_read_the_buffers_minibatches(algorithm, space):
    def train(rollout_end):
        env = make_vec_env(lambda: Toy(copy.deepcopy(space), length=5, truncate=True), 3)
        model = algorithm("MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy", env, n_steps=8, seed=0)
        return actor_vector(model.learn(48, Hook(rollout_end=rollout_end)))

    assert th.equal(train(lambda callback: list(callback.model.rollout_buffer.get(4))), train(lambda callback: None))
