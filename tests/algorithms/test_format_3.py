"""What commit 4ee963f stored. Never regenerate these files: they stand for what users have."""

import json

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_crpn import CRPN
from sb3_crpn.policies import MlpPolicy
from tests.helpers import ROOT, Masked, Toy, contents, logged, same, state_of

FIXTURES = ROOT / "tests/data/format_3"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


def loaded(name):
    model = CRPN.load(FIXTURES / name)
    task = Masked(model.action_space) if name == "masked" else Toy(model.observation_space, model.action_space)
    env = make_vec_env(lambda: task)
    if name == "normalized_memory":
        env = VecNormalize.load(FIXTURES / "vecnormalize.pkl", make_vec_env(lambda: Toy(spaces.Box(90, 110, (4,)))))
    model = CRPN.load(FIXTURES / name, env, device="cpu")
    if "replay" in EXPECTED[name]:
        model.load_replay_buffer(FIXTURES / f"{name}_replay")
    return model


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_model_predicts_as_it_did_and_trains_on(name, tmp_path):
    model, expected = loaded(name), EXPECTED[name]
    actions = model.predict(np.array(expected["observations"]), deterministic=True, action_masks=expected["action_masks"])[0]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-6)
    assert {key: getattr(model, key) for key in expected["settings"]} == expected["settings"]
    model.save(tmp_path / "again")
    assert same(state_of(model), state_of(CRPN.load(tmp_path / "again", device="cpu")))
    assert not logged(model, 1, reset_num_timesteps=False)[0]["train/update_skipped"]
    assert model._n_updates == expected["n_updates"] + 1


@pytest.mark.parametrize("name", [name for name in EXPECTED if "replay" in EXPECTED[name]])
def test_a_stored_critic_and_its_replay_are_whole(name):
    model, expected = loaded(name), EXPECTED[name]
    steps = contents(model.replay_buffer)
    found = dict(steps=model.replay_buffer.size(), rewards=steps["rewards"].sum(), terminations=steps["terminated"].sum())
    assert found == pytest.approx(expected["replay"])
    assert (steps["masks"] is not None and (steps["masks"].sum(1) == 3).all()) == (name == "masked")
    if "action_values" in expected:
        found = model.action_values(expected["observations"], [expected["action"]] * 8)
        np.testing.assert_allclose(found, expected["action_values"], atol=1e-4)


def test_what_was_stored_in_vec_normalizes_units_comes_to_the_environments():
    model = loaded("normalized_memory")
    assert model.replay_buffer.sample(999).observations.mean() == pytest.approx(100, abs=2)
    shift = model.learn(1, reset_num_timesteps=False)._parts.critic.network.observations[0].shift
    assert shift.tolist() == pytest.approx([100] * 4, abs=6)


def test_a_stored_replay_of_more_actions_is_refused():
    with pytest.raises(ValueError, match="other spaces"):
        CRPN("MlpPolicy", Toy(spaces.Discrete(5), spaces.Discrete(2))).load_replay_buffer(FIXTURES / "discrete_replay")


def test_a_stored_masked_model_still_needs_its_masks():
    with pytest.raises(ValueError, match="action_masks"):
        CRPN.load(FIXTURES / "masked").predict(np.zeros(4))


def test_stored_policies_open():
    expected = EXPECTED["continuous"]
    for policy in (MlpPolicy.load(FIXTURES / "policy.pt"), th.load(FIXTURES / "policy_module.pt", weights_only=False)):
        actions = policy.predict(np.array(expected["observations"]), deterministic=True)[0]
        np.testing.assert_allclose(actions, expected["actions"], atol=1e-6)
