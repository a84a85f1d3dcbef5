"""What users do with the replay."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_crpn import CRPN
from sb3_crpn.critics.returns import CUT_OFF, STEP, TERMINAL
from tests.helpers import Masked, Toy, bandits


def test_added_steps_are_joined_into_episodes():
    replay = CRPN("MlpPolicy", Toy(spaces.Box(0, 99, (1,)))).replay_buffer
    for obs, done, cut in [(0, 0, 0), (1, 1, 0), (5, 1, 1), (7, 0, 0)]:
        replay.add(np.float32([[obs]]), np.float32([[obs + 1]]), [[0.5, 0]], [obs], [done], [{"TimeLimit.truncated": cut}])
    replay.add([[20], [30]], [[21], [31]], np.zeros((2, 2)), [0, 0], [False, True], [{}, {}])
    rows = replay.contents()
    assert rows["obs"].ravel().tolist() == [0, 1, 5, 6, 7, 8, 20, 21, 30]
    assert rows["kinds"].tolist() == [STEP, TERMINAL, STEP, CUT_OFF, STEP, CUT_OFF, STEP, CUT_OFF, TERMINAL]
    for bad, message in [
        (dict(action=[0.5]), "action.*shape"),
        (dict(reward=[np.nan]), "reward.*finite"),
        (dict(infos=[]), "info"),
    ]:
        with pytest.raises(ValueError, match=message):
            replay.add(**dict(obs=[0], next_obs=[1], action=[0, 0], reward=[0], done=[0], infos=[{}]) | bad)
    np.testing.assert_equal(replay.contents(), rows)


def test_the_critic_learns_from_a_demonstrator_what_the_policy_has_not_tried():
    model = CRPN(
        "MlpPolicy", bandits(lambda obs, action, rng: action[0] ** 2, actions=spaces.Box(-1, 3, (1,))), noise=0.02, seed=0
    )
    for obs, action in np.random.uniform(-1, [1, 3], (1000, 2)):
        model.replay_buffer.add([obs], [obs], [action], [action**2], [True], [{}])
    network = model.learn(1024)._parts.critic.network
    outputs = network.at(network.prepare(th.zeros(2, 1)))(th.tensor([[-0.5], [0.75]]))  # the actions 0 and 2.5
    assert (network.values.mean + network.values.std * outputs).ravel().tolist() == pytest.approx([0, 6.25], abs=0.6)


def test_an_assigned_buffer_is_used_or_refused():
    donor, model = CRPN("MlpPolicy", Toy(), n_steps=8).learn(8), CRPN("MlpPolicy", Toy(), n_steps=8)
    model.replay_buffer = donor.replay_buffer
    assert model.learn(8) and donor.replay_buffer.size() == 16
    for other in (
        ReplayBuffer(9, Toy().observation_space, Toy().action_space),
        CRPN("MlpPolicy", "Pendulum-v1").replay_buffer,
    ):
        model.replay_buffer = other
        with pytest.raises(ValueError, match=r"replay_buffer\.add"):
            model.learn(8)
    (value := CRPN("MlpPolicy", Toy(), critic="value")).replay_buffer = donor.replay_buffer
    with pytest.raises(ValueError, match="keeps no replay"):
        value.learn(8)


def test_a_replay_that_is_damaged_anywhere_is_refused_by_name(tmp_path):
    model, path = CRPN("MlpPolicy", Masked(spaces.Discrete(3)), n_steps=32, seed=0).learn(32), tmp_path / "steps.pkl"
    model.save_replay_buffer(path)
    whole, rows = path.read_bytes(), model.replay_buffer.contents()
    for damaged in (
        each for at in range(0, len(whole), 97) for each in (whole[:at], whole[:at] + b"\x01" * 40 + whole[at + 40 :])
    ):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"steps\.pkl is damaged"):
            model.load_replay_buffer(path)
    np.testing.assert_equal(model.replay_buffer.contents(), rows)
