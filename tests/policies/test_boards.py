import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.drawn import Goal
from sb3_crpn import CRPN
from tests.helpers import Toy, act, bandits

PICTURE = spaces.Box(0, 255, (4, 4, 3), np.uint8)
FRAME = spaces.Box(0, 255, (36, 36, 1), np.uint8)


def picture(row, level):
    image = np.zeros(PICTURE.shape, np.uint8)
    image[row, 1, 2] = level
    return image


@pytest.mark.learning
@pytest.mark.parametrize(
    ("policy", "level"), [("MlpPolicy", 255), ("CnnPolicy", 255), ("CnnPolicy", 1), ("MultiInputPolicy", 255)]
)
def test_the_defaults_learn_from_a_small_picture(policy, level, tmp_path):
    def wrap(image):
        return dict(board=image) if policy == "MultiInputPolicy" else image

    def pay(obs, action, rng):
        return (obs["board"] if isinstance(obs, dict) else obs)[action].any()

    space = spaces.Dict(board=PICTURE) if policy == "MultiInputPolicy" else PICTURE
    model = CRPN(policy, bandits(pay, lambda rng: wrap(picture(rng.integers(4), level)), space, spaces.Discrete(4)), seed=0)
    model.learn(1536).save(tmp_path / "model")
    model, obs = CRPN.load(tmp_path / "model"), wrap(np.array([picture(row, level) for row in range(4)]))
    assert act(model, obs).tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(model.action_values(obs), np.eye(4), atol=0.1)


def test_weights_that_read_only_the_brightness_load_and_act_as_before():
    old, new = (CRPN("CnnPolicy", Toy(PICTURE), seed=seed) for seed in (0, 1))
    old.policy.features_extractor.convolution.weight.data[:, 3:] = 0
    state = {key: each[:, :3] if key.endswith("convolution.weight") else each for key, each in old.policy.state_dict().items()}
    new.policy.load_state_dict(state)
    assert np.array_equal(act(new, obs := PICTURE.sample()), act(old, obs))


def test_a_task_with_goals_gets_hindsight_beside_a_camera():
    space = spaces.Dict(Goal(0).observation_space.spaces | dict(view=FRAME))
    env = TransformObservation(Goal(0), lambda obs: obs | dict(view=FRAME.sample()), space)
    model = CRPN("MultiInputPolicy", env, n_steps=16).learn(16)
    assert model.critic == "action_value" and model._hindsight() is not None
    assert CRPN("MultiInputPolicy", env, hindsight=False).critic == "value"


@pytest.mark.parametrize(
    "space", [spaces.Box(0, 1, (3, 2, 5), bool), spaces.Box(-1, 1, (6, 7)), spaces.Box(0, 2, (3, 3, 1), np.int8)], ids=str
)
def test_cnn_policy_takes_any_small_board(space):
    assert CRPN("CnnPolicy", Toy(space), n_steps=16).learn(32)._n_updates == 2


@pytest.mark.parametrize(
    ("policy", "space"),
    [("CnnPolicy", FRAME), ("MultiInputPolicy", spaces.Dict(a=FRAME, b=PICTURE, c=spaces.Box(0, 1, (2,))))],
)
def test_the_action_value_critic_takes_large_images_if_asked_and_stores_them_as_bytes(policy, space):
    model = CRPN(policy, make_vec_env(lambda: Toy(space)), critic="action_value", n_steps=16, seed=0)
    before = [each.clone() for each in model._parts.critic.network.extractor.parameters()]
    after, obs = model.learn(32)._parts.critic.network.extractor.parameters(), model.replay_buffer.rows.obs
    assert all((old != new).any() for old, new in zip(before, after, strict=True))
    assert (obs["a"] if isinstance(obs, dict) else obs).dtype == np.uint8
