"""What commit 88cb524 stored. Never regenerate these files: they stand for what users have."""

import json

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from sb3_crpn import CRPN
from sb3_crpn.policies import MlpPolicy
from tests.helpers import ROOT, Masked, Toy, contents, logged, same, state_of
from tests.replay.test_hindsight import Line, relabelled

FIXTURES = ROOT / "tests/data/format_4"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


def loaded(name):
    model = CRPN.load(FIXTURES / name)
    tasks = dict(masked=lambda: Masked(model.action_space), goals=Line)
    env = make_vec_env(tasks.get(name, lambda: Toy(model.observation_space, model.action_space)), 2)
    model = CRPN.load(FIXTURES / name, env, device="cpu")
    if "replay" in EXPECTED[name]:
        model.load_replay_buffer(FIXTURES / f"{name}_replay")
    return model


def observations(name):
    obs = EXPECTED[name]["observations"]
    return {key: np.array(each) for key, each in obs.items()} if isinstance(obs, dict) else np.array(obs)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_model_predicts_as_it_did_and_trains_on(name, tmp_path):
    model, expected = loaded(name), EXPECTED[name]
    actions = model.predict(observations(name), deterministic=True, action_masks=expected["action_masks"])[0]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-6)
    assert {key: getattr(model, key) for key in expected["settings"]} == expected["settings"]
    model.save(tmp_path / "again")
    assert same(state_of(model), state_of(CRPN.load(tmp_path / "again", device="cpu")))
    assert not any(log["train/update_skipped"] for log in logged(model, 64, reset_num_timesteps=False))
    assert model._n_updates == expected["n_updates"] + 2


@pytest.mark.parametrize("name", [name for name in EXPECTED if "replay" in EXPECTED[name]])
def test_a_stored_critic_and_its_replay_are_whole(name):
    model, expected = loaded(name), EXPECTED[name]
    steps = contents(model.replay_buffer)
    found = dict(steps=model.replay_buffer.size(), rewards=steps["rewards"].sum(), terminations=steps["terminated"].sum())
    assert found == pytest.approx(expected["replay"])
    assert (steps["masks"] is not None and (steps["masks"].sum(1) == 3).all()) == (name == "masked")
    values = model.action_values(observations(name), expected["valued"])
    np.testing.assert_allclose(values, expected["action_values"], rtol=1e-5, atol=1e-4)


def test_stored_infos_reach_compute_reward():
    arrived, wanted, actions, rewards, _ = (each.ravel() for each in relabelled(loaded("goals")))
    expected = -1.0 * (np.abs(arrived - wanted) > 0.1) - np.abs(actions) / 10 - 5 * (np.abs(arrived) > 3)
    np.testing.assert_allclose(rewards, expected, atol=1e-4)


def test_a_stored_replay_keeps_the_steps_from_before_a_change_of_task():
    model = CRPN("MlpPolicy", Toy(), n_steps=8)
    model.load_replay_buffer(FIXTURES / "changed_task_replay")
    assert model.learn(8).replay_buffer.size() == 72


def test_stored_policies_open():
    for policy in (MlpPolicy.load(FIXTURES / "policy.pt"), th.load(FIXTURES / "policy_module.pt", weights_only=False)):
        actions = policy.predict(observations("continuous"), deterministic=True)[0]
        np.testing.assert_allclose(actions, EXPECTED["continuous"]["actions"], atol=1e-6)
