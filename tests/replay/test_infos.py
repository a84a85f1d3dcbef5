"""What is kept of each step's info, and what that costs."""

import pickle
import threading
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_crpn import CRPN
from tests.helpers import Toy, contents
from tests.replay.test_hindsight import Line

pytestmark = pytest.mark.usefixtures("few_states")


class Reporting(Line):
    """``extra(step)`` goes into each info, and ``read(info)`` is added to each reward."""

    def __init__(self, extra, read=lambda info: 0):
        self.extra, self.read, self.total = extra, read, 0

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal)[..., 0] + [self.read(each) for each in info]

    def step(self, action):
        self.place, self.age, self.total = (self.place + action).clip(-3, 3), self.age + 1, self.total + 1
        info = self.extra(self.total)
        return self.observe(), self.compute_reward(self.place, self.goal, [info])[0], False, self.age == 10, info


def trained(env, steps, **settings):
    return CRPN("MultiInputPolicy", env, n_critic_updates=1, hessian=None, seed=0, **settings).learn(steps)


def kept(model):
    return [pickle.loads(each) if each else {} for each in contents(model.replay_buffer)["infos"]]


def peak(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("vectorize", [DummyVecEnv, lambda makers: SubprocVecEnv(makers, "fork")], ids=["here", "in a worker"])
def test_only_what_is_read_is_kept_even_if_it_is_seldom_read(vectorize):
    def extra(step):
        return dict(frame=np.zeros(10**5), crashed=step == 200, costs=dict(impact=step, log="x" * 999))

    env = vectorize([lambda: Reporting(extra, lambda info: info["crashed"] and info["costs"]["impact"])])
    model = trained(env, 256, max_replay_bytes=10**5)
    env.close()
    assert model.replay_buffer.size() == 256
    assert kept(model)[0] == dict(crashed=False) and kept(model)[199] == dict(crashed=True, costs=dict(impact=200))


@pytest.mark.parametrize(
    "read",
    [
        lambda info: info.get("costs", {}).get("fuel", 0),
        lambda info: sum(info["costs"].values()),
        lambda info: sum(value for _, value in info["costs"].items()),
        lambda info: dict(info)["costs"]["fuel"],
        lambda info: {**info}["costs"]["fuel"],
        lambda info: len(info["costs"]) + ("odd" in info),
    ],
)
def test_any_way_of_reading_an_info_gives_the_played_rewards_beside_what_pickle_refuses(read):
    def extra(step):
        return dict(costs=dict(fuel=step % 7), debug=dict(hook=lambda: 0)) | (dict(odd=None) if step % 2 else {})

    model = trained(Reporting(extra, read), 256)
    assert [read(info) for info in kept(model)] == [read(extra(step)) for step in range(1, 257)]


def test_added_infos_are_treated_alike():
    model = CRPN("MultiInputPolicy", Reporting(lambda _: {}, lambda info: info["fuel"]))
    obs = model.observation_space.sample()
    model.replay_buffer.add(obs, obs, [0], 0, False, [dict(fuel=3, lock=threading.Lock())])
    assert kept(model) == [dict(fuel=3)]


def test_one_large_info_costs_its_own_size():
    env = Reporting(lambda step: dict(log="x" * 50_000 * (step == 100)), lambda info: 0 * len(info["log"]))
    model = trained(env, 1024, max_replay_bytes=200_000)
    assert model.replay_buffer.size() == 1024 and max(len(info["log"]) for info in kept(model)) == 50_000


@pytest.mark.parametrize("sizes", [(2000, 2000), (10, 2000), (9000, 2000)], ids=str)
def test_infos_that_are_read_fill_the_limit_and_no_more(sizes):
    env = Reporting(lambda step: dict(log=f"{step:{sizes[step > 512]}}"), lambda info: 0 * len(info["log"]))
    model = trained(env, 1536, max_replay_bytes=10**6)
    steps = [int(info["log"]) for info in kept(model)]
    assert steps == list(range(1537 - len(steps), 1537)) and 0.85 * 10**6 < 2000 * len(steps) < 10**6


def test_an_info_that_cannot_fit_is_refused_and_loses_no_earlier_step():
    env = Reporting(lambda step: dict(log="x" * 10**6 * (step == 290)), lambda info: 0 * len(info["log"]))
    model = trained(env, 256, max_replay_bytes=10**6)
    with pytest.raises(ValueError, match="max_replay_bytes"):
        model.learn(256)
    assert model.replay_buffer.size() == 256


@pytest.mark.parametrize("width", [4, 500])
def test_saving_or_loading_takes_at_most_a_quarter_of_the_replay_again(width, tmp_path):
    count, env = 400_000 // width, Toy(spaces.Box(0, 1, (width,)))
    model, other = (CRPN("MlpPolicy", env, max_replay_bytes=3 * count * 4 * width) for _ in range(2))
    for _ in range(3):  # so that the ring has wrapped
        obs = np.random.rand(count, width)
        model.replay_buffer.add(obs, obs, obs[:, :2], obs[:, 0], np.ones(count), [{}] * count)
    size = sum(array.nbytes for array in model.replay_buffer.rows.arrays())
    assert peak(lambda: model.save_replay_buffer(tmp_path / "replay")) < size / 4
    assert peak(lambda: other.load_replay_buffer(tmp_path / "replay")) < 1.25 * size
    np.testing.assert_equal(contents(other.replay_buffer), contents(model.replay_buffer))
