"""The search for sparse rewards: when it runs, what it seeks, and that it leaves the answer alone."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import everyday
from benchmarks.drawn import Plant
from benchmarks.sparse import Lift
from sb3_crpn import CRPN
from sb3_crpn.exploration.scout import novelty
from sb3_crpn.replay.persistence import persistence
from sb3_crpn.rollouts.noise import Holding, Noise
from tests.helpers import Hook, Toy, act, actor_vector, logged, score


class Corridor(everyday.Task):
    """``pay`` has the task and the action. The second action is idle, and all features but the place and the age are noise."""

    length, observation_space, action_space = 100, spaces.Box(-9, 9, (5,)), spaces.Box(-1, 1, (2,))

    def __init__(self, pay, terminates=False):
        self.pay, self.terminates = pay, terminates

    def start(self):
        self.place = self.rng.uniform(-0.1, 0.1)

    def observe(self):
        return np.float32([self.place, self.age % 100 / 100, *self.rng.normal(size=3)])

    def act(self, action):
        self.place = np.clip(self.place + 0.1 * action[0], -1, 1)
        return self.pay(self, action)

    def step(self, action):
        obs, reward, _, late, info = super().step(action)
        return obs, reward, late and self.terminates, late and not self.terminates, info


def last_share(env, steps=2048):
    return logged(CRPN("MlpPolicy", env, n_critic_updates=2, hessian=None, seed=0), steps)[-1]["train/search_share"]


TRIFLES = dict(
    nothing=lambda task, action: 0.0,
    offset=lambda task, action: -3.0,
    effort=lambda task, action: 5 - 1e-3 * action @ action - 0.01 * abs(action[1]),
    noise=lambda task, action: task.rng.normal(0, 0.01),
    lump=lambda task, action: 50.0 * (task.age == 99),
)


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize("trifle", TRIFLES)
def test_a_trifle_leaves_the_search_working(trifle, terminates, few_states):
    assert last_share(Corridor(TRIFLES[trifle], terminates)) > 0.4


@pytest.mark.parametrize("env", [Plant(0), Plant(1), "CartPole-v1", Toy()], ids=["plant", "plant", "falls", "no trace"])
def test_the_search_hardly_plays_where_it_is_not_needed(env, few_states):
    logs = logged(CRPN("MlpPolicy", env, n_critic_updates=2, hessian=None, seed=0), 2048)
    assert sum(log["train/search_share"] for log in logs) < (1 if env != "CartPole-v1" else 3.5)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_persistence_is_the_correlation_over_eight_steps_whatever_the_units(unit):
    def found(correlation):
        """With an autoregressive feature beside a constant one."""
        rng, obs = np.random.default_rng(0), np.full((1000, 2), 7.0)
        obs[:, 0], replay = rng.normal(size=1000), CRPN("MlpPolicy", Toy(spaces.Box(-np.inf, np.inf, (2,)))).replay_buffer
        following = obs.copy()
        following[:, 0] = correlation * obs[:, 0] + (1 - correlation**2) ** 0.5 * rng.normal(size=1000)
        replay.add(unit * obs, unit * following, 0 * obs, np.zeros(1000), np.zeros(1000), [{}] * 1000)
        return persistence(replay)

    assert [found(each) for each in (-0.9, 0.3, 0.9, 0.99)] == pytest.approx([0, 0, 0.9**8, 0.99**8], abs=0.04)


@pytest.fixture
def no_free_spells(monkeypatch):
    monkeypatch.setattr("sb3_crpn.rollouts.noise.FREE", 0.0)


def test_half_of_the_episodes_are_left_to_the_policy():
    noise, n = Noise(np.random.default_rng(0)), 1000
    noise.holding, draws = Holding(0.8, 64), []
    for age in range(100):
        noise.forget(np.full(n, age))
        draws.append(noise.normal((n, 1), np.ones(1)))
    assert (np.diff(draws, axis=0) == 0).any(0).mean() == pytest.approx(0.5, abs=0.06)


def test_the_scouts_turns_are_whole_episodes(few_states):
    model, turns = CRPN("MlpPolicy", make_vec_env(lambda: Corridor(TRIFLES["nothing"]), 16), n_critic_updates=1, seed=0), []
    model.learn(16 * 16 * 28, Hook(rollout_end=lambda _: turns.append(model._parts.search.scouting)))
    changes = 16 * (1 + np.flatnonzero(np.diff(turns)))
    assert len(changes) > 1 and (changes % Corridor.length <= 16).all()


def played_while_searching(model, n_steps):
    model.n_steps, played, model._parts.search.weight = n_steps, [], 1.0
    hook = Hook(lambda callback: played.append(callback.locals["actions"].item()) or len(played) < n_steps)
    model.learn(n_steps, hook, reset_num_timesteps=False)
    return np.array(played)


@pytest.mark.parametrize(("noise", "size"), [("auto", 1.5), (0.1, 0.1)])
def test_the_search_holds_large_draws_unless_the_noise_is_given_and_predict_holds_none(noise, size, no_free_spells):
    env = Toy(spaces.Discrete(1), spaces.Box(-1, 1, (1,)), length=10**6, reward=lambda *_: 0.0)
    model = CRPN("LinearPolicy", env, n_steps=64, noise=noise, seed=0).learn(64)
    predicted = np.array([model.predict(env.reset(seed=0)[0])[0][0] for _ in range(500)])
    played = played_while_searching(model, 12_000)
    held, lengths = played[1:][np.diff(played) == 0], np.diff(np.flatnonzero(np.diff(played)))
    assert len(held) / len(played) == pytest.approx(0.77, abs=0.05) and 50 < lengths.max() < 64
    assert np.std(held) == pytest.approx(size, rel=0.2) and abs(np.corrcoef(predicted[1:], predicted[:-1])[0, 1]) < 0.15


def test_a_held_choice_is_any_of_them(no_free_spells):
    model = CRPN("MlpPolicy", Toy(spaces.Discrete(1), spaces.Discrete(2), length=10**6), n_steps=8, seed=0).learn(8)
    model.policy.action_net.weight.data.zero_()
    model.policy.action_net.bias.data = th.tensor([0.0, -12.0])
    played = played_while_searching(model, 12_000)
    assert np.mean(played) == pytest.approx(0.4, abs=0.1) and np.mean(np.compress(played[:-1], played[1:])) > 0.9


def test_novelty_ranks_states_by_how_rare_they_are_whatever_the_units():
    points = th.eye(3)[th.tensor([0] * 90 + [1] * 9 + [2])]
    found = novelty(points, points)
    assert found[0] < found[90] < found[99]
    th.testing.assert_close(novelty(1000 * points + 5, 1000 * points + 5), found, atol=1e-3, rtol=0)


@pytest.mark.learning
def test_where_nothing_pays_the_scout_roams_and_the_policy_and_its_values_stay_at_zero():
    env = gym.wrappers.TransformReward(gym.make("MountainCarContinuous-v0"), lambda _: 0.0)
    model, seen = CRPN("MlpPolicy", env, seed=0), []
    model.learn(4096, Hook(rollout_end=lambda _: seen.append(abs(act(model, np.float32([-0.5, 0])).item()))))
    assert model.replay_buffer.rows.obs[:, 0].min() < -1 and max(seen) < 0.1
    assert not model.action_values([-0.5, 0], [[-1], [0], [1]]).any()


def test_callbacks_see_the_policy_while_the_scout_plays(few_states):
    model = CRPN("MlpPolicy", Corridor(TRIFLES["nothing"]), n_critic_updates=8, seed=0).learn(256)
    while not model._parts.search.scouting:
        assert model.learn(256, reset_num_timesteps=False).num_timesteps < 2048
    before, seen = actor_vector(model), []
    model.learn(256, Hook(lambda _: seen.append(th.equal(actor_vector(model), before))), reset_num_timesteps=False)
    assert all(seen) and not th.equal(model._parts.search.scout.theta, before)


@pytest.mark.learning
def test_a_payment_that_no_action_affects_does_not_change_the_policy():
    def make():
        env = Corridor(lambda task, action: 50 * (task.age == 99) - abs(task.place))
        return gym.wrappers.TransformObservation(env, lambda obs: obs[:2], spaces.Box(-9, 9, (2,)))

    assert score(CRPN("MlpPolicy", make(), seed=0).learn(8192), make, 4) > 50 - 6


@pytest.mark.slow
@pytest.mark.learning
def test_the_defaults_find_a_prize_that_takes_a_run_up():
    """Balancing at the top as well is left to the sparse suite."""

    class Reach(Lift):
        def step(self, action):
            obs, reward, _, late, info = super().step(action)
            return obs, reward, bool(reward), late, info

    assert score(CRPN("MlpPolicy", Reach(), seed=0).learn(24_576), Reach, 4) == 1


def test_a_spoiled_scout_costs_one_update(few_states):
    model = CRPN("MlpPolicy", Corridor(TRIFLES["nothing"]), n_critic_updates=2, seed=0).learn(256)
    while not model._parts.search.scouting:
        model.learn(256, reset_num_timesteps=False)
    model._parts.search.scout._values.network.first.weight.data.fill_(np.nan)
    assert sum(log["train/update_skipped"] for log in logged(model, 2048, reset_num_timesteps=False)) == 1
