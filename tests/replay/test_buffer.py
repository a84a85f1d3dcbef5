"""What users do with the replay."""

import io
import warnings

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_crpn import CRPN
from tests.helpers import Hook, Masked, Toy, actor_vector, bandits, contents

pytestmark = pytest.mark.usefixtures("few_states")


class Counter(Toy):
    """Observes 100 times its age, and pays 1,000 times that age."""

    def __init__(self, truncate=True, dtype=np.float32):
        super().__init__(spaces.Box(0, 1e4, (1,), dtype), length=5, reward=lambda env, _: 1e3 * env.age, truncate=truncate)
        self.observation_space.sample = lambda: np.array([100 * self.age], dtype)


class Lock(Toy):
    """Ten right picks in a row pay 1, and a wrong one ends the episode. The last action is never legal."""

    code = (2, 0, 3, 1, 1, 0, 2, 3, 0, 1)

    def __init__(self):
        super().__init__(spaces.Box(0, 1, (11,)), spaces.Discrete(5), length=10)
        self.observation_space.sample = lambda: np.eye(11, dtype=np.float32)[self.age]

    def action_masks(self):
        return np.arange(5) < 4

    def step(self, action):
        right = action == self.code[self.age]
        obs, _, over, *rest = super().step(action)
        return obs, float(right and over), over or not right, *rest


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: VecNormalize(env, clip_reward=0.5)], ids=["bare", "normalized"])
@pytest.mark.parametrize(("truncate", "memory", "dtype"), [(False, False, np.int16), (True, True, np.float64)])
def test_it_holds_the_environments_own_steps_by_time_and_environment(wrap, truncate, memory, dtype):
    env = wrap(make_vec_env(lambda: Counter(truncate, dtype), 2))
    model = CRPN("MlpPolicy", env, n_steps=3, memory=memory, seed=0).learn(18)
    steps, ages = contents(model.replay_buffer), np.arange(9).repeat(2) % 5
    obs, next_obs = (steps[name]["observation"] if memory else steps[name] for name in ("obs", "next_obs"))
    assert obs.dtype == dtype and model.replay_buffer.size() == 18 and steps["times"].tolist() == ages.tolist()
    assert obs.ravel().tolist() == (100 * ages).tolist()
    np.testing.assert_allclose(next_obs.ravel(), 100 * (ages + 1), rtol=1e-5)
    np.testing.assert_allclose(steps["rewards"], 1e3 * (ages + 1), rtol=1e-5)
    assert steps["terminated"].tolist() == ((ages == 4) & (not truncate)).tolist()


def test_frames_that_are_stacked_after_vec_normalize_train():
    model = CRPN("MlpPolicy", VecFrameStack(VecNormalize(make_vec_env(Counter, 2)), 3), n_steps=7).learn(28)
    assert model._n_updates == 2 and model.replay_buffer.sample(5).observations.shape == (5, 3)


@pytest.mark.parametrize(
    "space", [spaces.Discrete(3), spaces.Dict(a=spaces.Box(0, 9, (2, 2), np.uint8), b=spaces.Discrete(3))]
)
def test_a_sample_has_the_fields_of_sb3s(space):
    env, is_dict = Toy(space, spaces.MultiDiscrete([2, 3])), isinstance(space, spaces.Dict)
    ours = CRPN("MultiInputPolicy" if is_dict else "MlpPolicy", env, device="cpu").replay_buffer
    theirs = (DictReplayBuffer if is_dict else ReplayBuffer)(9, space, env.action_space, "cpu")
    with pytest.raises(ValueError, match="empty"):
        ours.sample(1)
    obs, next_obs = (th.utils._pytree.tree_map(lambda x: np.array([x]), space.sample()) for _ in range(2))
    for buffer in (ours, theirs):
        buffer.add(obs, next_obs, np.array([[1, 2]]), np.array([0.5]), np.array([True]), [{}])
    assert type(ours.sample(3)) is type(theirs.sample(3))
    th.testing.assert_close(tuple(ours.sample(3)), tuple(theirs.sample(3)))


def test_added_steps_are_joined_into_episodes():
    replay = CRPN("MlpPolicy", Toy(spaces.Box(0, 99, (1,)))).replay_buffer
    for obs, done, cut in [(0, 0, 0), (1, 1, 0), (2, 0, 0), (3, 1, 1), (4, 0, 0), (7, 0, 0)]:
        replay.add(np.float32([[obs]]), np.float32([[obs + 1]]), [[0.5, 0]], [obs], [done], [{"TimeLimit.truncated": cut}])
    for obs in ([20, 30], [21, 31]):
        replay.add(obs, np.add(obs, 1), np.zeros((2, 2)), [0, 0], [False, True], [{}, {}])
    steps = contents(replay)
    assert steps["obs"].ravel().tolist() == [0, 1, 2, 3, 4, 7, 20, 30, 21, 31] == (steps["next_obs"].ravel() - 1).tolist()
    assert steps["times"].tolist() == [0, 1, 0, 1, 0, 0, 0, 0, 1, 0] and steps["terminated"].nonzero()[0].tolist() == [1, 7, 9]


@pytest.mark.parametrize(
    ("actions", "bad", "message"),
    [
        (spaces.Box(-1, 1, (2,)), dict(action=[0.5]), "action.*shape"),
        (spaces.MultiBinary(2), dict(action=[2, 0]), "action.*whole"),
        (spaces.MultiDiscrete([3, 3]), dict(action=[1.7, 0]), "action.*whole"),
        (spaces.MultiBinary(2), dict(action_masks=[0, 1, 1, 1]), "forbid"),
        (spaces.MultiBinary(2), dict(action_masks=[1, 1]), "masks"),
        (spaces.MultiBinary(2), dict(reward=[np.nan]), "reward.*finite"),
        (spaces.MultiBinary(2), dict(done=[2]), "done"),
        (spaces.MultiBinary(2), dict(next_obs=dict(a=1)), "next_obs"),
        (spaces.MultiBinary(2), dict(infos=[]), "info"),
        (spaces.MultiBinary(2), dict(infos=[None]), "info"),
    ],
)
def test_an_impossible_step_is_named_and_changes_nothing(actions, bad, message):
    model = CRPN("MlpPolicy", Toy(spaces.Box(0, 99, (1,)), actions), memory=True)
    model.replay_buffer.add([0], [1], [0, 0], [0], [0], [{}])
    model.save_replay_buffer(before := io.BytesIO())
    with pytest.raises(ValueError, match=message):
        model.replay_buffer.add(**dict(obs=[1], next_obs=[2], action=[0, 0], reward=[0], done=[0], infos=[{}]) | bad)
    model.save_replay_buffer(after := io.BytesIO())
    assert before.getvalue() == after.getvalue()


@pytest.mark.slow
@pytest.mark.learning
def test_the_critic_learns_from_a_demonstrator_what_the_policy_has_not_tried():
    model = CRPN(
        "MlpPolicy", bandits(lambda obs, action, rng: action[0] ** 2, actions=spaces.Box(-1, 3, (1,))), noise=0.02, seed=0
    )
    for obs, action in np.random.uniform(-1, [1, 3], (1000, 2)):
        model.replay_buffer.add([obs], [obs], [action], [action**2], [True], [{}])
    assert model.learn(1024).action_values(np.zeros((2, 1)), [[0], [2.5]]) == pytest.approx([0, 6.25], abs=0.6)


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize("with_masks", [False, True])
def test_demonstrations_teach_a_masked_model(with_masks):
    model, env = CRPN("MlpPolicy", DummyVecEnv([Lock] * 8), seed=0), Lock()
    for _ in range(30):
        obs, _ = env.reset()
        for action in env.code:
            following, reward, done, *_ = env.step(action)
            model.replay_buffer.add(obs, following, action, reward, done, [{}], *[env.action_masks()] * with_masks)
            obs = following
    picks = model.learn(3072).predict(np.eye(11)[:10], deterministic=True, action_masks=[env.action_masks()] * 10)[0]
    assert tuple(picks) == env.code


def test_added_rewards_count_as_rewards_that_varied():
    model = CRPN("MlpPolicy", Toy(reward=lambda *_: 0.0), n_steps=8, n_critic_updates=1)
    model.replay_buffer.add(np.zeros(4), np.zeros(4), [0, 0], 1.0, True, [{}])
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.learn(8 * 11)


@pytest.mark.parametrize("settings", [{}, dict(critic="value"), dict(n_steps=None, n_episodes=4)], ids=str)
@pytest.mark.parametrize("restart", [False, True])
def test_short_stopped_runs_keep_their_steps_and_add_up_to_an_update(settings, restart):
    model = CRPN("MlpPolicy", Toy(length=7), **dict(n_steps=32, seed=0) | settings)
    before = actor_vector(model)
    for _ in range(5):
        model.learn(10**6, StopTrainingOnMaxEpisodes(1), reset_num_timesteps=restart)
    assert model._n_updates == 1 and not th.equal(before, actor_vector(model))
    assert settings or model.replay_buffer.size() == 35


def test_steps_before_ctrl_c_are_kept_and_a_checkpoint_has_those_so_far(tmp_path):
    def interrupt(callback):
        if callback.n_calls == 7:
            raise KeyboardInterrupt

    model = CRPN("MlpPolicy", Toy())
    with pytest.raises(KeyboardInterrupt):
        model.learn(99, [CheckpointCallback(5, tmp_path, save_replay_buffer=True), Hook(interrupt)])
    assert model.replay_buffer.size() == 7
    model.load_replay_buffer(tmp_path / "rl_model_replay_buffer_5_steps")
    assert model.replay_buffer.size() == 5


def test_train_adds_no_steps():
    model = CRPN("MlpPolicy", Toy(), n_steps=8)
    model.set_logger(Logger(None, []))
    with pytest.raises(ValueError, match=r"learn\("):
        model.train()
    model.learn(8).train()
    assert model.replay_buffer.size() == 8


def test_it_stays_within_its_limit_and_keeps_the_latest_steps():
    env = Toy(reward=lambda env, _: env.total)
    model = CRPN("MlpPolicy", env, n_steps=200, max_replay_bytes=3000, hessian=None).learn(400)
    assert 2900 < sum(array.nbytes for array in model.replay_buffer.rows.arrays()) <= 3000
    rewards = contents(model.replay_buffer)["rewards"]
    assert rewards.tolist() == list(range(401 - len(rewards), 401))
    with pytest.raises(ValueError, match="max_replay_bytes"):
        CRPN("MlpPolicy", Toy(), max_replay_bytes=100)


def test_only_that_limit_bounds_it():
    replay, zeros = CRPN("MlpPolicy", Toy(spaces.Box(0, 1, (1,)), spaces.Discrete(2))).replay_buffer, np.zeros(300_000)
    replay.add(zeros, zeros, zeros, zeros, zeros + 1, [{}] * len(zeros))
    assert replay.size() == len(zeros)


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


def test_a_model_that_keeps_none_says_so(algorithm):
    model = algorithm("MlpPolicy", Toy(), discount_from_start=False)
    assert not model.replay_buffer
    with pytest.raises(ValueError, match=r"keeps no replay.*action_value"):
        model.replay_buffer.add(np.zeros(4), np.zeros(4), [0, 0], 1.0, True, [{}])


def test_it_is_saved_apart_from_the_model(tmp_path):
    model = CRPN("MlpPolicy", Toy(), n_steps=16).learn(128)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    loaded = CRPN.load(tmp_path / "model")
    assert loaded.replay_buffer.size() == 0
    loaded.load_replay_buffer(tmp_path / "replay")
    np.testing.assert_equal(contents(loaded.replay_buffer), contents(model.replay_buffer))
    with pytest.warns(UserWarning, match="Only the latest.*max_replay_bytes"):
        CRPN.load(tmp_path / "model", max_replay_bytes=3000).load_replay_buffer(tmp_path / "replay")
    with pytest.warns(UserWarning, match="Nothing was saved"):
        CRPN("MlpPolicy", "CartPole-v1", critic="value").save_replay_buffer(io.BytesIO())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Toy(), "Pendulum-v1"),
        (Toy(action_space=spaces.Discrete(4)), Toy(action_space=spaces.Discrete(5))),
        (Toy(action_space=spaces.MultiBinary(2)), Toy()),
        (Toy(action_space=spaces.Box(-1, np.float32([1, 2]))), Toy(action_space=spaces.Box(-1, np.float32([2, 1])))),
        (Toy(spaces.Discrete(3)), Toy(spaces.Box(0, 3, (1,)))),
    ],
)
def test_a_replay_of_other_spaces_is_refused_by_name(first, second, tmp_path):
    CRPN("MlpPolicy", first, n_steps=8).learn(8).save_replay_buffer(tmp_path / "steps")
    with pytest.raises(ValueError, match=r"steps is of other spaces: it has observations"):
        CRPN("MlpPolicy", second).load_replay_buffer(tmp_path / "steps")


def test_a_replay_that_is_damaged_anywhere_is_refused_by_name(tmp_path):
    model, path = CRPN("MlpPolicy", Masked(spaces.Discrete(3)), n_steps=32, seed=0).learn(32), tmp_path / "steps.pkl"
    model.save_replay_buffer(path)
    whole, rows = path.read_bytes(), contents(model.replay_buffer)
    for damaged in (
        each for at in range(0, len(whole), 97) for each in (whole[:at], whole[:at] + b"\x02" * 40 + whole[at + 40 :])
    ):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"steps\.pkl is damaged"):
            model.load_replay_buffer(path)
    np.testing.assert_equal(contents(model.replay_buffer), rows)
