"""Whole episodes into and out of the replay, and SB3's replay files."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv
from torch.utils._pytree import tree_leaves, tree_map

from benchmarks.drawn import Goal
from sb3_crpn import CRPN
from tests.actions.test_mixed import NESTED
from tests.helpers import Hook, Masked, Toy, contents

DICT = spaces.Dict(a=spaces.Box(0, 1, (2, 2)), b=spaces.Discrete(3))


def model_for(env, **settings):
    return CRPN("MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy", env, **settings)


def episode(env, count, terminates=False):
    def several(space, count):
        return tree_map(lambda *each: np.array(each), *(space.sample() for _ in range(count)))

    last = np.arange(count) == count - 1
    return dict(
        observations=several(env.observation_space, count + 1),
        actions=several(env.action_space, count),
        rewards=np.random.normal(size=count),
        terminations=last & terminates,
        truncations=last & (not terminates),
    )


def assert_same(found, given):
    for name in given:
        for own, other in zip(tree_leaves(found[name]), tree_leaves(given[name]), strict=True):
            assert own.shape == other.shape and np.allclose(own, other, atol=1e-6), name


@pytest.mark.parametrize("memory", [False, True])
@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (None, spaces.Box(0, 5, (2, 2))),
        (spaces.Discrete(5), spaces.Discrete(3)),
        (DICT, NESTED),
        (DICT, spaces.MultiBinary(2)),
    ],
    ids=["boxes", "numbers", "nested", "bits"],
)
def test_episodes_come_back_as_they_were_given(observations, actions, memory):
    env = Toy(observations, actions)
    given, replay = (
        [episode(env, 1, True), episode(env, 7), episode(env, 3, True)],
        model_for(env, memory=memory).replay_buffer,
    )
    replay.add_episodes(iter(given))
    replay.add_episodes(replay.episodes())
    assert replay.size() == 22
    for found, each in zip(replay.episodes(), given * 2, strict=True):
        assert_same(found, each)


def test_the_steps_of_several_environments_are_sorted_into_their_episodes(few_states):
    env = DummyVecEnv([lambda: Masked(spaces.Discrete(3))] * 2)
    env.envs[0].length, env.envs[1].length, played = 3, 50, []
    hook = Hook(lambda each: played.append(each.locals["actions"].ravel()))
    found = CRPN("MlpPolicy", env, n_steps=8).learn(16, hook).replay_buffer.episodes()
    assert [(len(each.rewards), each.terminations[-1], each.truncations[-1]) for each in found] == [
        (3, True, False),
        (8, False, True),
        (3, True, False),
        (2, False, True),
    ]
    assert found[1].actions.tolist() == np.array(played)[:, 1].tolist() and found[1].action_masks.sum() == 16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(observations=np.zeros((4, 4))), r"episode 1's observations \(one more than its rewards\)"),
        (dict(observations=np.zeros((4, 5))), "episode 1's observations"),
        (dict(rewards=[0, 1, np.nan, 0]), "episode 1's rewards as finite numbers, but row 2 has nan"),
        (dict(actions=[0, 1, 3, 0]), "episode 1's actions as whole numbers"),
        (dict(actions=["up"] * 4), "episode 1's actions as numbers"),
        (dict(terminations=[0, 1, 0, 0]), "episode 1's terminations end it at step 1"),
        (dict(truncations=None), "episode 1 has no truncations"),
        (dict(rewards=[]), "episode 1's rewards are empty"),
        (dict(action_masks=np.ones((4, 2))), "episode 1's action_masks"),
        (dict(actions=[0, 0, 2, 0], action_masks=[[1, 1, 0]] * 5), "episode 1's action_masks forbid its action at step 2"),
    ],
)
def test_a_wrong_field_is_named_and_nothing_is_added(change, message):
    env = Toy(action_space=spaces.Discrete(3))
    replay = model_for(env).replay_buffer
    with pytest.raises(ValueError, match=message):
        replay.add_episodes([episode(env, 2), episode(env, 4) | change])
    assert replay.size() == 0 and replay.episodes() == []


def test_actions_in_other_units_and_more_steps_than_fit_are_refused():
    replay = model_for(env := Toy(), max_replay_bytes=4000).replay_buffer
    with pytest.raises(ValueError, match="most actions outside"):
        replay.add_episodes([episode(env, 4) | dict(actions=np.full((4, 2), 50))])
    with pytest.raises(ValueError, match="need max_replay_bytes of at least"):
        replay.add_episodes([episode(env, 400)])
    with pytest.raises(ValueError, match="in a list"):
        replay.add_episodes(episode(env, 4))
    assert replay.size() == 0


@pytest.mark.parametrize("memory", [False, True])
@pytest.mark.parametrize(
    ("peer", "make", "settings"),
    [
        (SAC, lambda: Toy(action_space=spaces.Box(2, 9, (2,)), truncate=True), {}),
        (TD3, lambda: Toy(DICT), dict(buffer_size=22)),
        (DQN, lambda: Toy(spaces.Discrete(99), spaces.Discrete(3), truncate=True), dict(buffer_size=22)),
        (SAC, lambda: Goal(0), dict(replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs=dict(copy_info_dict=True))),
    ],
    ids=["sac", "td3, dict, full", "dqn, full", "her"],
)
def test_sb3s_replay_files_hold_the_steps_that_were_played(peer, make, settings, memory, tmp_path):
    played = []

    class Noting(gym.Wrapper):
        def step(self, action):
            played.append((action, *(result := super().step(action))[:3]))
            return result

    policy = "MultiInputPolicy" if isinstance(make().observation_space, spaces.Dict) else "MlpPolicy"
    old = peer(policy, make_vec_env(lambda: Noting(make()), 2), **dict(buffer_size=99, learning_starts=99) | settings)
    old.learn(24).learn(24).save_replay_buffer(tmp_path / "old")
    model = model_for(make(), memory=memory)
    model.load_replay_buffer(tmp_path / "old")
    rows = contents(model.replay_buffer)
    kept = played[-min(48, settings.get("buffer_size", 99)) :]
    actions, next_obs, rewards, terminated = (
        tree_map(lambda *each: np.array(each), *column) for column in zip(*kept, strict=True)
    )
    found = rows["actions"], model.replay_buffer._observed(rows["next_obs"]), rows["rewards"], rows["terminated"]
    for own, other in zip(
        tree_leaves(found),
        tree_leaves(
            (actions, dict(sorted(next_obs.items())) if isinstance(next_obs, dict) else next_obs, rewards, terminated)
        ),
        strict=True,
    ):
        np.testing.assert_allclose(np.ravel(own), np.ravel(other), atol=1e-5)
    assert max(len(each.rewards) for each in model.replay_buffer.episodes()) <= 12


def test_a_file_with_shared_memory_is_read_and_one_of_other_spaces_refused(tmp_path):
    sharing = dict(optimize_memory_usage=True, replay_buffer_kwargs=dict(handle_timeout_termination=False))
    DQN("MlpPolicy", "CartPole-v1", buffer_size=50, learning_starts=99, **sharing).learn(80).save_replay_buffer(
        tmp_path / "old"
    )
    model = CRPN("MlpPolicy", "CartPole-v1")
    model.load_replay_buffer(tmp_path / "old")
    rows = contents(model.replay_buffer)
    moved = rows["obs"][:, 0] + 0.02 * rows["obs"][:, 1]
    assert len(moved) == 49 and np.allclose(moved[~rows["terminated"]], rows["next_obs"][~rows["terminated"], 0], atol=1e-6)
    with pytest.raises(ValueError, match="other spaces"):
        CRPN("MlpPolicy", "Acrobot-v1").load_replay_buffer(tmp_path / "old")
