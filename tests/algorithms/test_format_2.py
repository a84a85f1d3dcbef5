"""What commit 27c385e stored. Never regenerate these files: they stand for what users have."""

import json

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

import sb3_crpn
from sb3_crpn import CRPN
from sb3_crpn.policies import MlpPolicy
from tests.helpers import ROOT, Masked, logged, same, state_of

FIXTURES = ROOT / "tests/data/format_2"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
TASKS = dict(masked=Masked(spaces.Discrete(4)), paper="CartPole-v1", reinforce="CartPole-v1")


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_model_predicts_as_it_did_and_trains_on(name, tmp_path):
    expected = EXPECTED[name]
    algorithm, obs = getattr(sb3_crpn, expected["algorithm"]), np.float32(expected["observations"])
    model = algorithm.load(FIXTURES / f"{name}.zip", device="cpu")
    actions = model.predict(obs, deterministic=True, action_masks=expected.get("action_masks"))[0]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-6)
    np.testing.assert_allclose(model.policy.predict_values(th.tensor(obs)).detach()[:, 0], expected["values"], atol=1e-4)
    assert {key: getattr(model, key) for key in expected["settings"]} == expected["settings"]
    assert bool(model.replay_buffer) == ("action_values" in expected)
    if "action_values" in expected:
        np.testing.assert_allclose(model.action_values(obs, [[1.0]] * 8), expected["action_values"], atol=1e-4)

    model.save(tmp_path / "again")
    task = TASKS.get(name, "Pendulum-v1")
    again = algorithm.load(tmp_path / "again", sb3_crpn.CRPN("MlpPolicy", task).env, device="cpu")
    assert same(state_of(model), state_of(again))
    assert not logged(again, 1, reset_num_timesteps=False)[0]["train/update_skipped"]
    assert again._n_updates == expected["n_updates"] + 1


def test_a_stored_masked_model_still_needs_its_masks():
    with pytest.raises(ValueError, match="action_masks"):
        CRPN.load(FIXTURES / "masked.zip").predict(np.zeros(4))


def test_a_stored_replay_and_stored_policies_open():
    model, expected = CRPN("MlpPolicy", "Pendulum-v1", policy_kwargs=dict(net_arch=[8])), EXPECTED["action_value"]
    model.set_parameters(str(FIXTURES / "action_value.zip"))
    for policy in (model, MlpPolicy.load(FIXTURES / "policy.pt"), th.load(FIXTURES / "policy_module.pt", weights_only=False)):
        np.testing.assert_allclose(
            policy.predict(expected["observations"], deterministic=True)[0], expected["actions"], atol=1e-6
        )
    model.load_replay_buffer(FIXTURES / "replay.pkl")
    assert model.replay_buffer.size() == 256 and model.learn(1)._n_updates == 1
