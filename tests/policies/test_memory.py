import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks.tasks import TMaze
from sb3_crpn import CRPN
from sb3_crpn.policies import MultiInputPolicy
from sb3_crpn.policies.memory import OBSERVED, TRACES
from tests.helpers import Hook, Masked, Toy, contents
from tests.rollouts.test_workers import InTurn

DICT = spaces.Dict(a=spaces.Box(0, 1, (2, 2)), b=spaces.MultiDiscrete([2, 3]))


@pytest.mark.parametrize("in_workers", [False, True])
def test_the_replays_traces_are_those_of_each_episode_alone_written_out(in_workers):
    makers = [lambda n=n: Toy(length=n, truncate=True) for n in (3, 7)]
    env = InTurn(makers, [1, 1]) if in_workers else DummyVecEnv(makers)
    model = CRPN("MlpPolicy", env, n_steps=5, memory=[0, 0.8], act_in_workers=in_workers, seed=0).learn(20)
    rows, pasts = contents(model.replay_buffer), {}
    for row, (obs, action) in enumerate(zip(rows["obs"][OBSERVED], rows["actions"], strict=True)):
        past = pasts.get(obs.tobytes(), [])
        for name, seen in [("obs", past), ("next_obs", [*past, np.r_[obs, action]])]:
            now, first = rows[name][OBSERVED][row], np.r_[(seen[0] if seen else obs)[:4], 0, 0]
            for trace, decay in zip(rows[name][TRACES][row].reshape(2, 6), (0, 0.8), strict=True):
                expected = decay ** len(seen) * first + sum((1 - decay) * decay**age * x for age, x in enumerate(seen[::-1]))
                np.testing.assert_allclose(trace, expected - np.r_[now, 0, 0], atol=1e-5)
        pasts[now.tobytes()] = seen
    assert max(map(len, pasts.values())) == 7


def test_the_default_memory_holds_the_last_three_steps_exactly_and_a_slow_trace():
    rows = contents(CRPN("MlpPolicy", Toy(length=30), n_steps=30, memory=True, seed=0).learn(30).replay_buffer)
    steps = np.c_[rows["obs"][OBSERVED], rows["actions"]]
    traces = rows["obs"][TRACES][-1].reshape(4, 6) + np.r_[steps[-1, :4], 0, 0]
    slow = 0.9**29 * np.r_[steps[0, :4], 0, 0] + 0.1 * 0.9 ** np.arange(29) @ steps[-2::-1]
    np.testing.assert_allclose(traces, [steps[-2], steps[-3], steps[-4], slow], atol=1e-5)


def test_a_model_with_other_traces_keeps_them_when_it_is_loaded_with_memory_on(tmp_path):
    CRPN("MlpPolicy", Toy(), memory=[0, 0.5, 0.9]).save(tmp_path / "model")
    assert CRPN.load(tmp_path / "model", memory=True).predict(np.zeros(4))[1][0].shape == (1, 3, 6)


def test_under_vec_normalize_the_policy_is_shown_stored_steps_as_it_played_them():
    env = VecNormalize(make_vec_env(lambda: Toy(spaces.Box(90, 110, (4,)), truncate=True)), training=False)
    env.obs_rms.mean[:], env.obs_rms.var[:] = 100, 25
    model = CRPN("MlpPolicy", env, n_steps=20, memory=True).learn(20)
    for key, shown in model._normalization().to_policy(contents(model.replay_buffer)["obs"]).items():
        np.testing.assert_allclose(shown, model.rollout_buffer.observations[key][:, 0], atol=1e-4)


@pytest.mark.parametrize("space", [None, DICT, spaces.Discrete(3)], ids=["box", "dict", "discrete"])
@pytest.mark.parametrize("sampling", [dict(n_steps=7), dict(n_episodes=2)])
def test_predict_plays_an_episode_as_training_did_also_after_loading(few_states, algorithm, space, sampling, tmp_path):
    policy, played = "MultiInputPolicy" if space is DICT else "MlpPolicy", []
    env = DummyVecEnv([lambda n=n: Toy(space, length=n, truncate=True) for n in (3, 5)])
    model = algorithm(policy, env, memory=True, seed=0, noise=1e-7, **sampling)
    model.policy.action_net.weight.data.normal_(0, 0.1)
    model.save(tmp_path / "model")
    model.learn(
        1, Hook(lambda each: played.append((model._last_obs, model._last_episode_starts, each.locals["clipped_actions"])))
    )
    model.policy.save(tmp_path / "policy")
    assert MultiInputPolicy.load(tmp_path / "policy").predict(played[0][0])[1][0].shape[:2] == (2, 4)
    loaded, state = algorithm.load(tmp_path / "model"), None
    for obs, starts, actions in played:
        predicted, state = loaded.predict(obs, state, starts, deterministic=True)
        np.testing.assert_allclose(predicted, actions, atol=1e-5)


@pytest.mark.parametrize("critic", ["value", "action_value"])
@pytest.mark.parametrize("space", [spaces.Discrete(4), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)], ids=str)
def test_masks_vec_normalize_and_the_users_extractor_go_with_it(critic, space):
    class Own(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 3)
            self.layer = th.nn.Linear(*space.shape, 3)

        def forward(self, obs):
            return self.layer(obs)

    env = VecNormalize(make_vec_env(lambda: Masked(space), 2))
    model = CRPN("MlpPolicy", env, n_steps=6, critic=critic, memory=True, policy_kwargs=dict(features_extractor_class=Own))
    assert model.learn(24)._n_updates == 2 and np.isfinite(evaluate_policy(model, env, 2)[0])


@pytest.mark.learning
def test_a_cue_is_remembered_to_the_end_of_a_corridor():
    model = CRPN("MlpPolicy", make_vec_env(lambda: TMaze(5), 8), memory=True, seed=0).learn(5120)
    assert evaluate_policy(model, make_vec_env(lambda: TMaze(5), 4, seed=1), 20)[0] == 1


def test_forgetting_the_state_is_warned_of_once():
    model, state = CRPN("MlpPolicy", Toy(), memory=True), None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(20):
            action, state = model.predict(np.zeros(4), state if step % 5 else None)
        assert not caught and action.shape == (2,)
        for _ in range(20):
            model.predict(np.zeros(4))
    assert ["no state" in str(each.message) for each in caught] == [True]
    with pytest.raises(ValueError, match="state has shape"):
        model.predict(np.zeros((2, 4)), state)


def test_what_it_cannot_do_points_elsewhere(algorithm, tmp_path):
    with pytest.raises(ValueError, match="VecFrameStack"):
        algorithm("CnnPolicy", Toy(spaces.Box(0, 255, (36, 36, 1), np.uint8)), memory=True)
    with pytest.raises(ValueError, match="MlpPolicy and memory=True"):
        algorithm("MlpLstmPolicy", gym.make("CartPole-v1"))
    algorithm("MlpPolicy", Toy()).save(tmp_path / "model")
    with pytest.raises(ValueError, match="new model"):
        algorithm.load(tmp_path / "model", memory=True)
