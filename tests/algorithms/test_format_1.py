"""What commit 4300539 stored. Never regenerate these files: they stand for what users have."""

import json

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from sb3_crpn import ACRPN, CRPN, REINFORCE
from sb3_crpn.policies import MlpPolicy
from sb3_crpn.rollouts.batch import map_obs
from tests.helpers import ROOT, Toy, same, state_of

FIXTURES = ROOT / "tests/data/format_1"
PINNED = dict(defaults=CRPN, acrpn=ACRPN, paper=CRPN, acrpn_paper=ACRPN, reinforce=REINFORCE, dict=CRPN, own_class=CRPN)


def read(name):
    """Recorded observations, and what the model predicted."""
    tape = {}
    for key, array in np.load(FIXTURES / f"steps/{name}.npz").items():
        field, _, part = key.partition("/")
        tape[field] = tape.get(field, {}) | {part: array} if part else array
    return tape


@pytest.mark.parametrize("name", PINNED)
def test_a_stored_model_predicts_as_it_did_and_trains_on_after_another_save(name, tmp_path):
    tape, model = read(name), PINNED[name].load(FIXTURES / f"steps/{name}.zip")
    actions = model.predict(map_obs(lambda x: x[3], tape["obs"]), deterministic=True)[0]
    np.testing.assert_allclose(actions, tape["predictions"], atol=1e-6)
    model.save(tmp_path / "again")
    again = PINNED[name].load(tmp_path / "again", Toy(model.observation_space, model.action_space))
    assert same(state_of(model), state_of(again)) and getattr(again, "critic", "value") == "value"
    assert again.learn(1, reset_num_timesteps=False)._n_updates == model._n_updates + 1


def test_stored_weights_go_into_a_new_model_and_stored_policies_open():
    tape, model = read("defaults"), CRPN("MlpPolicy", "Pendulum-v1", policy_kwargs=dict(net_arch=[8]), n_steps=32)
    model.set_parameters(str(FIXTURES / "steps/defaults.zip"))
    for policy in (model, MlpPolicy.load(FIXTURES / "policy.pt"), th.load(FIXTURES / "policy_module.pt", weights_only=False)):
        np.testing.assert_allclose(policy.predict(tape["obs"][3], deterministic=True)[0], tape["predictions"], atol=1e-6)
    assert model.learn(1)._n_updates == 1


def test_the_first_stored_models_predict_identically_and_train_on(algorithm):
    expected = json.loads((FIXTURES / "predictions.json").read_text())[algorithm.__name__]
    model = algorithm.load(FIXTURES / f"{algorithm.__name__}.zip", make_vec_env(expected["task"]))
    actions = model.predict(np.array(expected["observations"]), deterministic=True)[0]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-6)
    assert model.learn(1, reset_num_timesteps=False)._n_updates == expected["n_updates"] + 1
