import io
import json
import os
import signal
import zipfile

import numpy as np
import pytest
import torch as th
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_crpn import ACRPN, CRPN, REINFORCE
from sb3_crpn.algorithms.files import replacing
from tests.helpers import Hook, Toy, exit_code, forked, logged, same, state_of

pytestmark = pytest.mark.usefixtures("few_states")


def test_a_loaded_model_continues_exactly_as_the_saved_one(algorithm, tmp_path):
    model = algorithm("MlpPolicy", Toy(), n_steps=32, learning_rate=lambda progress: progress / 100, seed=0).learn(96)
    model.save(tmp_path / "model")
    runs, loaded = [], algorithm.load(tmp_path / "model")
    if model.replay_buffer:
        model.save_replay_buffer(tmp_path / "replay")
        loaded.load_replay_buffer(tmp_path / "replay")
    for each in (model, loaded):
        each.set_env(Toy())
        each.set_random_seed(1)
        runs.append((logged(each, 96, reset_num_timesteps=False)[0]["train/learning_rate"], state_of(each)))
    assert runs[0][0] == runs[1][0] == pytest.approx(1 / 300)
    assert same(runs[0][1], runs[1][1])


@pytest.mark.parametrize(("n_steps", "at_load", "expected"), [(None, {}, 256), (8, {}, 8), (None, dict(n_steps=64), 64)])
def test_loading_with_another_number_of_environments(algorithm, n_steps, at_load, expected):
    model, file = (
        algorithm(
            "MlpPolicy", make_vec_env(Toy, 2), n_steps=n_steps, discount_from_start=False, policy_kwargs=dict(net_arch=[4])
        ).learn(1),
        io.BytesIO(),
    )
    model.save(file)
    loaded = algorithm.load(file, make_vec_env(Toy, 4), device="cpu", **at_load)
    assert loaded.n_steps == expected and same([tensor.cpu() for tensor in state_of(model)], state_of(loaded))
    assert loaded.learn(1, reset_num_timesteps=False).num_timesteps == model.num_timesteps + 4 * expected


def test_set_parameters_copies_everything(tmp_path):
    model, other = CRPN("MlpPolicy", Toy(), n_steps=16).learn(32), ACRPN("MlpPolicy", Toy())
    model.save(tmp_path / "model")
    other.set_parameters(str(tmp_path / "model"))
    assert same(state_of(model), state_of(other))


def test_ppos_weights_carry_over_but_its_file_is_not_taken_for_ours(tmp_path):
    ppo = PPO("MlpPolicy", "Pendulum-v1", n_steps=64).learn(64)
    ppo.save(tmp_path / "ppo")
    with pytest.raises(ValueError, match="not saved by sb3-crpn"):
        CRPN.load(tmp_path / "ppo")
    model = CRPN("MlpPolicy", "Pendulum-v1", normalize_observations=False, scale_actions=False)
    model.policy.load_state_dict(ppo.policy.state_dict(), strict=False)
    assert model.predict(np.ones(3), deterministic=True)[0] == ppo.predict(np.ones(3), deterministic=True)[0]
    assert model.learn(1)._n_updates == 1


def test_a_kill_during_save_leaves_the_old_checkpoint_and_a_private_draft_that_the_next_save_removes(tmp_path):
    path = tmp_path / "model.zip"
    CRPN("MlpPolicy", "CartPole-v1").save(path)
    path.chmod(0o600)
    old = path.read_bytes()

    def die_in_saving():
        th.save = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
        CRPN("MlpPolicy", "CartPole-v1", device="cpu").save(path)

    assert exit_code(forked(die_in_saving)) == -signal.SIGKILL
    assert path.read_bytes() == old and [each.stat().st_mode & 0o777 for each in tmp_path.iterdir()] == [0o600] * 2
    with replacing(tmp_path / "live", ".zip"):  # as another process's
        CRPN.load(path).save(tmp_path / "other")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["live.zip", "model.zip", "other.zip"]


@pytest.mark.parametrize(
    "change",
    [
        dict(
            alpha=np.float64(9), target_kl=np.float32(0.1), gamma=np.float32(0.9), n_steps=np.int64(16), momentum=np.float64(0)
        ),
        dict(lr_schedule=lambda _: np.float64(1e-3)),
    ],
    ids=["settings", "rate"],
)
@pytest.mark.parametrize("critic", ["value", "action_value"])
def test_whatever_a_callback_has_set_loads(change, critic, tmp_path):
    model = CRPN("MlpPolicy", Toy(), n_steps=16, critic=critic).learn(
        32, Hook(lambda callback: vars(callback.model).update(change))
    )
    model.policy.optimizer.param_groups[0]["lr"] = np.float64(1e-3)
    model.alpha, model.norm = 0.0, "euclidean"  # the end of an annealing, and a change that no update has seen
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="alpha must be"):
        CRPN.load(tmp_path / "model", Toy()).learn(16)
    assert CRPN.load(tmp_path / "model", Toy(), alpha=1).learn(16)._n_updates == 3


@pytest.mark.parametrize("path", ["network", "experience", "reward_limit/sizes", "network/heads.value.weight"])
def test_a_renamed_entry_of_a_parts_state_is_refused(path):
    model, (*outer, name) = CRPN("MlpPolicy", Toy()), path.split("/")
    parameters = model.get_parameters()
    state = parameters["_parts"]["critic"][outer[0]] if outer else parameters["_parts"]["critic"]
    state["renamed"] = state.pop(name)
    with pytest.raises(RuntimeError, match=name):
        model.set_parameters(parameters)
    model.set_parameters(parameters, exact_match=False)


def test_a_failed_save_leaves_the_old_checkpoint_and_no_litter(algorithm, tmp_path, monkeypatch):
    model = algorithm("MlpPolicy", Toy())
    model.save(tmp_path / "new" / "model")
    monkeypatch.setattr(th, "save", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.save(tmp_path / "new" / "model")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["model.zip"]
    assert same(state_of(model), state_of(algorithm.load(tmp_path / "new" / "model")))


def test_our_own_state_is_not_pickled(algorithm, tmp_path):
    algorithm("MlpPolicy", Toy(), n_steps=8).learn(8).save(tmp_path / "model")
    data = json.loads(zipfile.ZipFile(tmp_path / "model.zip").read("data"))
    pickled = {name for name, value in data.items() if isinstance(value, dict) and ":serialized:" in value}
    sb3s = {"policy_class", "observation_space", "action_space", "_last_obs", "_last_episode_starts"}
    assert data["_format_version"] == 5 and pickled == sb3s | {"ep_info_buffer", "ep_success_buffer"}


def test_a_newer_format_gets_a_clear_message(tmp_path):
    model = CRPN("MlpPolicy", Toy())
    model._format_version = 6
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"format 6.*Upgrade sb3-crpn"):
        CRPN.load(tmp_path / "model")


def test_a_name_with_a_dot_beside_a_folder_of_that_name(tmp_path):
    (path := tmp_path / "Pole0.5-v0").mkdir()
    model = CRPN("MlpPolicy", Toy())
    model.save(path)
    assert (tmp_path / "Pole0.5-v0.zip").is_file() and same(state_of(model), state_of(CRPN.load(path)))
    model.set_parameters(str(path))


@pytest.mark.parametrize(("saver", "loader"), [(CRPN, REINFORCE), (ACRPN, REINFORCE), (REINFORCE, CRPN)])
def test_the_file_of_another_algorithm_is_refused_by_name(saver, loader, tmp_path):
    saver("MlpPolicy", Toy()).save(tmp_path / "model")
    with pytest.raises(ValueError, match=f"saved by {saver.__name__},"):
        loader.load(tmp_path / "model")


@pytest.mark.parametrize("peer", [A2C, PPO])
def test_a_peers_file_gives_its_policy_whatever_its_optimizer(peer, tmp_path):
    other = peer("MlpPolicy", "Pendulum-v1", n_steps=64).learn(64)
    other.save(tmp_path / "other")
    model = CRPN("MlpPolicy", "Pendulum-v1", n_steps=64).learn(64)
    model.set_parameters(str(tmp_path / "other"), exact_match=False)
    assert model.predict(np.ones(3), deterministic=True)[0] == other.predict(np.ones(3), deterministic=True)[0]
    assert model.learn(64)._n_updates == 2
