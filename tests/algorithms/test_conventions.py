"""What SB3's and Gymnasium's users take for granted."""

import io
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_crpn import CRPN
from tests.helpers import ROOT, Toy, actor_vector, logged

pytestmark = pytest.mark.usefixtures("few_states")
BOX = spaces.Box(0, 1, (2,))


def made(env, algorithm=CRPN, policy=None, **settings):
    policy = policy or ("MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy")
    return algorithm(policy, env, **dict(n_steps=16, seed=0) | settings)


def updates(model):
    """Whether two updates move the policy."""
    before = actor_vector(model)
    return not any(log["train/update_skipped"] for log in logged(model, 32)) and not th.equal(before, actor_vector(model))


@pytest.mark.parametrize(
    ("value", "dtype"), [(np.inf, np.float32), (np.nan, np.float64), (1e200, np.float32), (1e6, np.float16)]
)
@pytest.mark.parametrize("memory", [False, True])
def test_a_replay_loads_after_a_simulator_has_blown_up_at_an_episodes_end(value, dtype, memory):
    class Bursting(Toy):
        def step(self, action):
            obs, reward, over, *rest = super().step(action)
            return np.full(4, value) if over else obs, reward, over, *rest

    model = made(Bursting(spaces.Box(-1, 1, (4,), dtype)), memory=memory).learn(32)
    model.save_replay_buffer(file := io.BytesIO())
    model.load_replay_buffer(io.BytesIO(file.getvalue()))
    assert model.replay_buffer.size() == 32


def test_so_does_one_that_format_4_stored():
    (model := made(Toy())).load_replay_buffer(ROOT / "tests/data/format_4/burst_replay")
    assert model.replay_buffer.size() == 32 and updates(model)


@pytest.mark.filterwarnings("ignore:Nothing was saved")
def test_checkpoints_may_ask_any_class_for_its_replay(algorithm, tmp_path):
    made(Toy(), algorithm).learn(16, CheckpointCallback(10, tmp_path, save_replay_buffer=True))
    assert (tmp_path / "rl_model_10_steps.zip").exists()


class Given(BaseFeaturesExtractor):
    def __init__(self, space, net):
        super().__init__(space, 8)
        self.net = net

    def forward(self, obs):
        return self.net(obs).tanh()


@pytest.mark.parametrize("how", ["argument", "closure"])
def test_the_critic_trains_a_copy_of_a_given_backbone(how):
    net = th.nn.Linear(4, 8)
    given = dict(features_extractor_class=Given, features_extractor_kwargs=dict(net=net))
    given = given if how == "argument" else dict(features_extractor_class=partial(Given, net=net))
    model = made(Toy(), alpha=1e12, policy_kwargs=given, device="cpu")
    before = net.weight.detach().clone()
    model.learn(32)
    assert (net.weight - before).norm() < 1e-5 and (model._parts.critic.network.extractor.net.weight - before).norm() > 1e-3


@pytest.mark.parametrize("critic", ["value", "action_value"])
@pytest.mark.parametrize("casts_back", [False, True])
def test_an_extractor_may_use_autocast(critic, casts_back):
    class Mixed(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 8)
            self.net = th.nn.Sequential(th.nn.Linear(4, 8), th.nn.Tanh(), th.nn.Linear(8, 8))

        def forward(self, obs):
            with th.autocast(obs.device.type, th.bfloat16):
                features = self.net(obs)
            return features.float() if casts_back else features

    assert updates(made(Toy(), critic=critic, policy_kwargs=dict(features_extractor_class=Mixed)))


@pytest.mark.parametrize("shape", [(84, 84), (3, 30, 400)])
def test_a_large_picture_is_not_taken_for_a_board(shape):
    with pytest.raises(ValueError, match="channel axis"):
        made(Toy(spaces.Box(0, 255, shape, np.uint8)), policy="CnnPolicy")


@pytest.mark.parametrize(
    "board", [spaces.Box(0, 1, (3, 6, 6)), spaces.Box(0, 1, (6, 6, 2), bool), spaces.Box(0, 9, (1, 6, 6), np.uint8)], ids=str
)
def test_a_board_in_a_dict_is_read_flat_whether_or_not_images_are_normalized(board):
    assert updates(made(Toy(spaces.Dict(board=board, other=BOX)), policy_kwargs=dict(normalize_images=False)))


@pytest.mark.parametrize("critic", ["value", "action_value"])
@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiDiscrete([3, 4], np.uint32),
        spaces.MultiDiscrete([100, 100], np.int8),
        spaces.Discrete(3, dtype=np.uint16),
        spaces.Box(0, 3, (2,), np.uint64),
    ],
    ids=repr,
)
def test_a_space_may_have_any_dtype(space, critic):
    for env in (Toy(space, space), Toy(spaces.Dict(a=space, b=BOX))):
        model = made(env, critic=critic)
        assert updates(model) and model.predict(env.observation_space.sample())[0].shape == env.action_space.shape


def test_action_values_need_no_reset_of_vec_normalize():
    assert made(VecNormalize(make_vec_env(Toy))).action_values(np.zeros(4), np.zeros(2)) == 0


def test_a_replay_too_small_for_the_environments_is_refused():
    with pytest.raises(ValueError, match="max_replay_bytes"):
        made(make_vec_env(Toy, 100), max_replay_bytes=3000).learn(1)


def test_gymnasiums_vector_environments_are_pointed_to_sb3s(algorithm):
    with pytest.raises(ValueError, match="make_vec_env"):
        made(gym.make_vec("CartPole-v1", 2), algorithm)
    with pytest.raises(ValueError, match="make_vec_env"):
        made(gym.make("CartPole-v1"), algorithm).set_env(gym.make_vec("CartPole-v1", 1))


@pytest.mark.parametrize(
    "space", [spaces.Graph(BOX, None), spaces.Text(4), spaces.Sequence(BOX), spaces.Tuple([BOX])], ids=repr
)
def test_an_observation_that_no_policy_reads_is_named(space):
    for each in (space, spaces.Dict(a=space)):
        with pytest.raises(ValueError, match=type(space).__name__):
            made(Toy(each))


@pytest.mark.parametrize(
    ("name", "advice"), [("lstm_hidden_size", "memory=True"), ("shared_lstm", "memory=True"), ("n_critics", "qf")]
)
def test_a_peers_policy_kwargs_are_pointed_to_ours(name, advice):
    with pytest.raises(TypeError, match=f"{name}.*{advice}"):
        made(Toy(), policy_kwargs={name: 1})


def test_a_bandit_may_have_gamma_0(algorithm):
    assert updates(made(Toy(truncate=True), algorithm, gamma=0))
