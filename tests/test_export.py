import copy

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_crpn import CRPN, export_onnx
from sb3_crpn.rollouts.batch import map_obs
from tests.helpers import ROOT, Masked, Toy

BOX = spaces.Box(5, 9, (4,), np.float64)
DICT = spaces.Dict(image=spaces.Box(0, 255, (1, 36, 36), np.uint8), vector=BOX, index=spaces.Discrete(3))


@pytest.mark.parametrize(
    ("policy", "observation_space", "action_space", "masked"),
    [
        ("MlpPolicy", BOX, spaces.Box(2, 8, (2, 2)), False),
        ("MultiInputPolicy", DICT, spaces.Box(-1, 1, (6,)), False),
        ("MlpPolicy", BOX, spaces.Discrete(3), False),
        ("MlpPolicy", BOX, spaces.MultiDiscrete([2, 3]), True),
    ],
)
def test_onnxruntime_gives_predicts_actions(policy, observation_space, action_space, masked, tmp_path):
    model = CRPN(policy, Toy(observation_space, action_space), n_steps=32, hessian=None, seed=0).learn(32)
    model.policy.action_net.weight.data.normal_(0, 0.3)  # so that some actions are clipped
    export_onnx(model, tmp_path / "policy.onnx", use_masking=masked)
    obs = map_obs(lambda *rows: np.array(rows), *(observation_space.sample() for _ in range(20)))
    masks = dict(action_masks=np.tile([False, True, True, False, True], (20, 1))) if masked else {}
    feed = map_obs(
        lambda x: x.astype(np.float32) if x.dtype.kind == "f" else x, obs if isinstance(obs, dict) else dict(observation=obs)
    )
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action"], feed | masks)
    np.testing.assert_allclose(actions, copy.deepcopy(model.policy).predict(obs, deterministic=True, **masks)[0], atol=1e-4)
    assert [path.name for path in tmp_path.iterdir()] == ["policy.onnx"] and len(np.unique(actions)) > 1


def test_the_file_takes_the_environments_own_observations_its_masks_and_a_state(tmp_path):
    def make():
        env = Masked(spaces.Discrete(4))
        env.observation_space = spaces.Dict(action=spaces.Box(50, 90, (2,)), level=spaces.Discrete(3))
        return env

    env, path = VecNormalize(make_vec_env(make, 3), norm_obs_keys=["action"]), tmp_path / "policy.onnx"
    model = CRPN("MultiInputPolicy", env, n_steps=8, memory=True, seed=0).learn(24)
    model.policy.action_net.weight.data.normal_(0, 1)
    export_onnx(model, path)
    session, env.training = onnxruntime.InferenceSession(path), False
    obs, starts, state, exported = env.reset(), np.ones(3, bool), None, np.zeros((3, 4, 9), np.float32)
    for _ in range(12):
        raw, masks = env.get_original_obs(), np.array(env.env_method("action_masks"))
        feed = dict(
            observation_action=raw["action"], level=raw["level"], action_masks=masks, state=exported, episode_start=starts
        )
        found, exported = session.run(["action", "next_state"], feed)
        actions, state = model.predict(obs, state, starts, True, masks)
        assert np.array_equal(found, actions) and np.allclose(exported, state[0], atol=1e-5)
        obs, _, starts, _ = env.step(actions)
    assert str(ROOT).encode() not in path.read_bytes() and b".py" not in path.read_bytes()
    model.save(tmp_path / "model")
    for bare in (None, make()):
        with pytest.raises(ValueError, match=r"VecNormalize\.load"):
            export_onnx(CRPN.load(tmp_path / "model", bare), path)


def test_keys_may_be_named_like_the_graphs_own_values(tmp_path):
    space = spaces.Dict({key: spaces.Box(-1, 1, (2,)) for key in ("linear", "view", "cat", "addmm", "val_0")})
    model, obs = CRPN("MultiInputPolicy", Toy(space)), map_obs(lambda x: x[None], dict(space.sample()))
    export_onnx(model, tmp_path / "policy.onnx")
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action"], obs)
    np.testing.assert_allclose(actions, model.predict(obs, deterministic=True)[0], atol=1e-5)


def test_a_model_that_only_normalized_rewards_needs_no_environment(tmp_path):
    CRPN("MlpPolicy", VecNormalize(make_vec_env(Toy), norm_obs=False), n_steps=8).learn(8).save(tmp_path / "model")
    export_onnx(CRPN.load(tmp_path / "model"), tmp_path / "policy.onnx")
    assert (tmp_path / "policy.onnx").exists()


def test_an_image_beside_a_normalized_vector(tmp_path):
    space = spaces.Dict(image=spaces.Box(0, 255, (36, 36, 1), np.uint8), vector=spaces.Box(50, 90, (4,)))
    env = VecNormalize(make_vec_env(lambda: Toy(space)), norm_obs_keys=["vector"])
    model = CRPN("MultiInputPolicy", env, n_steps=8, hessian=None).learn(8)
    env.training = False
    export_onnx(model, tmp_path / "policy.onnx")
    obs = model.env.reset()
    feed = obs | dict(vector=env.get_original_obs()["vector"])
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action"], feed)
    np.testing.assert_allclose(actions, model.predict(obs, deterministic=True)[0], atol=1e-5)
