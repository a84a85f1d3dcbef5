"""What commit 4300539 stored. Never regenerate these files: they stand for what users have."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_crpn import ACRPN, CRPN, REINFORCE
from sb3_crpn.critics import value
from sb3_crpn.policies import MlpPolicy
from sb3_crpn.rollouts import collector
from sb3_crpn.rollouts.batch import map_obs
from tests.helpers import ROOT, Hook, Toy, logged, same, state_of

FIXTURES = ROOT / "tests/data/format_1"
PINNED = dict(defaults=CRPN, acrpn=ACRPN, paper=CRPN, acrpn_paper=ACRPN, reinforce=REINFORCE, dict=CRPN, own_class=CRPN)


def read(name):
    """A recorded rollout, the change of each parameter that it caused, and the update's log."""
    tape = {}
    for key, array in np.load(FIXTURES / f"steps/{name}.npz").items():
        field, _, part = key.partition("/")
        tape[field] = tape.get(field, {}) | {part: array} if part else array
    return tape


class Replayed(DummyVecEnv):
    def __init__(self, model, tape):
        super().__init__([lambda: Toy(model.observation_space, model.action_space)] * 2)
        self.tape, self.row = tape, 0

    def now(self, field):
        return map_obs(lambda x: x[self.row], self.tape[field])

    def reset(self):
        return self.now("obs")

    def step_wait(self):
        lasts = [map_obs(lambda x, env=env: x[env], self.now("last")) for env in range(2)]
        infos = [{"TimeLimit.truncated": cut, "terminal_observation": lasts[i]} for i, cut in enumerate(self.now("truncated"))]
        result = self.now("new_obs"), self.now("rewards"), self.now("dones"), infos
        self.row += 1
        return result


def replay(name, monkeypatch):
    """The step that today's code takes on the recorded rollout, the recorded one, and the two logs."""
    tape, path = read(name), FIXTURES / f"steps/{name}.zip"
    env = Replayed(PINNED[name].load(path), tape)
    model = PINNED[name].load(path, env, device="cpu")
    monkeypatch.setattr(collector, "make_sampler", lambda *_: lambda *_: env.now("actions"))
    before = {key: parameter.detach().clone() for key, parameter in model.policy.named_parameters()}
    reseed = Hook(rollout_end=lambda _: th.manual_seed(0))
    (log,) = logged(model, 1, callback=reseed, reset_num_timesteps=False)
    np.testing.assert_allclose(model.rollout_buffer.values, tape["values"], rtol=1e-5, atol=1e-5)
    taken = {key: (parameter.detach() - before[key]).numpy() for key, parameter in model.policy.named_parameters()}
    assert taken.keys() == tape["step"].keys()
    return taken, tape["step"], log, tape["log"]


@pytest.mark.parametrize("name", PINNED)
def test_a_stored_model_takes_the_step_that_it_would_have_taken(name, monkeypatch, request):
    """
    Two corrections are set aside. Format 1 let a new scale change the value critic's predictions, which is restored here.
    And its ``approx_kl`` left out the move of the observation statistics.
    """
    if name == "paper" and os.environ.get("MKL_CBWR") != "COMPATIBLE":
        # Newton-CG's last directions follow the rounding, which MKL makes alike on all processors only if told at its start
        command = [sys.executable, "-m", "pytest", request.node.nodeid]
        assert subprocess.run(command, cwd=ROOT, env=os.environ | dict(MKL_CBWR="COMPATIBLE")).returncode == 0
        return
    monkeypatch.setattr(value, "rescale_head", lambda head, moments, targets: moments.update(targets, value.SCALE_RATE))
    taken, recorded, log, recorded_log = replay(name, monkeypatch)
    for key in recorded:
        np.testing.assert_allclose(taken[key], recorded[key], atol=2e-6, err_msg=key)
    # The residual is itself rounding, and so is the number of line searches that Newton-CG makes before it gives up
    rounding = {"train/solver_residual", *["train/solver_products"] * (name == "paper")}
    for key in recorded_log.keys() - {"train/approx_kl"} - rounding:
        assert log[key] == pytest.approx(float(recorded_log[key]), rel=1e-4, abs=1e-6), key


@pytest.mark.parametrize("name", ["defaults", "acrpn", "dict"])
def test_keeping_the_critics_predictions_changes_the_actors_step_little(name, monkeypatch):
    taken, recorded, *_ = replay(name, monkeypatch)
    taken, recorded = (np.concatenate([step[key].ravel() for key in step if "value" not in key]) for step in (taken, recorded))
    assert np.linalg.norm(taken - recorded) < 0.1 * np.linalg.norm(recorded)


@pytest.mark.parametrize("name", PINNED)
def test_a_stored_model_predicts_as_it_did_and_survives_another_save(name, tmp_path):
    tape, model = read(name), PINNED[name].load(FIXTURES / f"steps/{name}.zip")
    actions = model.predict(map_obs(lambda x: x[3], tape["obs"]), deterministic=True)[0]
    np.testing.assert_allclose(actions, tape["predictions"], atol=1e-6)
    model.save(tmp_path / "again")
    assert same(state_of(model), state_of(PINNED[name].load(tmp_path / "again")))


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
