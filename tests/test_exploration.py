"""When exploration noise lasts, and what novelty is paid."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.sparse import Search
from sb3_crpn import CRPN
from sb3_crpn.exploration import search
from sb3_crpn.exploration.search import novelty
from tests.helpers import Hook, Toy, logged, score


def chance_of_holding(correlation, ends=0, rewards=1000, unit=1.0):
    """With an autoregressive feature beside a constant one."""
    rng, obs = np.random.default_rng(0), np.full((1000, 2), 7.0)
    obs[:, 0], replay = rng.normal(size=1000), CRPN("MlpPolicy", Toy(spaces.Box(-np.inf, np.inf, (2,)))).replay_buffer
    following = obs.copy()
    following[:, 0] = correlation * obs[:, 0] + (1 - correlation**2) ** 0.5 * rng.normal(size=1000)
    replay.add(unit * obs, unit * following, 0 * obs, np.arange(1000) < rewards, np.arange(1000) < ends, [{}] * 1000)
    return search.Search().after(replay, replay.latest(1), warm_up=1.0).holding(replay).chance


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_noise_lasts_where_a_step_changes_little_whatever_the_units(unit):
    chances = [chance_of_holding(correlation, unit=unit) for correlation in (-0.9, 0.3, 0.5, 0.7, 0.99)]
    assert chances[:2] == [0, 0] and 0.1 < chances[2] < 0.9 and chances[3:] == [1, 1]


def test_noise_lasts_until_episodes_both_end_and_pay():
    assert chance_of_holding(0.9, ends=0) == chance_of_holding(0.9, ends=50, rewards=0) == 1
    assert chance_of_holding(0.9, ends=50, rewards=1) > 0.9 and chance_of_holding(0.9, ends=50) == 0


@pytest.mark.parametrize(
    ("space", "critic", "held"),
    [(spaces.Discrete(1), "action_value", True), (spaces.Discrete(1), "value", False), (None, "action_value", False)],
)
def test_training_noise_is_held_for_a_while_and_predicts_is_not(space, critic, held):
    env = Toy(space, spaces.Box(-1, 1, (1,)), length=10**6, reward=lambda *_: 0.0)
    model, played = CRPN("LinearPolicy", env, n_steps=64, critic=critic, noise=0.5, seed=0).learn(64), []
    predicted = np.array([model.predict(env.reset(seed=0)[0])[0][0] for _ in range(500)])
    model.n_steps = 8000
    vars(model._parts.critic).update(search=search.Search(weight=1.0))
    hook = Hook(lambda callback: played.append(callback.locals["actions"][0, 0]) or len(played) < 8000)
    model.learn(8000, hook, reset_num_timesteps=False)
    holds = np.diff(np.flatnonzero(np.diff(played)))
    assert [np.mean(holds >= k) for k in (2, 4, 16, 17)] == pytest.approx([held / 2, held / 4, held / 16, 0], abs=0.03)
    assert np.std(played) == pytest.approx(0.5, rel=0.1) and abs(np.corrcoef(predicted[1:], predicted[:-1])[0, 1]) < 0.15


@pytest.mark.parametrize(("chance", "repeats"), [(0.5, 0.8), (0.02, 0.02)])
def test_a_choice_is_held_unless_it_is_rare_and_keeps_its_probability(chance, repeats):
    model = CRPN("MlpPolicy", Toy(spaces.Discrete(1), spaces.Discrete(2), length=10**6), n_steps=8, seed=0).learn(8)
    model.policy.action_net.weight.data.zero_()
    model.policy.action_net.bias.data = th.tensor([1 - chance, chance]).log()
    model.n_steps, played, model._parts.critic.search = 10_000, [], search.Search(weight=1.0)
    hook = Hook(lambda callback: played.append(callback.locals["actions"].item()) or len(played) < 10_000)
    model.learn(10_000, hook, reset_num_timesteps=False)
    assert np.mean(played) == pytest.approx(chance, rel=0.25)
    assert np.mean(np.compress(played[:-1], played[1:])) == pytest.approx(repeats, abs=0.07)


def test_novelty_ranks_states_by_how_rare_they_are_whatever_the_units():
    points = th.eye(3)[th.tensor([0] * 90 + [1] * 9 + [2])]
    found = novelty(points, points)
    assert found[0] < 0 < found[90] < found[99]
    th.testing.assert_close(novelty(1000 * points + 5, 1000 * points + 5), found, atol=1e-3, rtol=0)


def test_the_bonus_for_novelty_ends_once_rewards_vary_and_one_huge_reward_does_not_bring_it_back(few_states):
    def bonuses(reward):
        model = CRPN("MlpPolicy", Toy(reward=reward, truncate=True), n_steps=1024, n_critic_updates=1, seed=0)
        return [log["train/novelty"] for log in logged(model, 7 * 1024)]

    assert bonuses(lambda env, _: 1e4 if env.total == 7002 else env.np_random.normal())[-2:] == [0, 0]
    assert min(bonuses(lambda env, action: -1.0 + (env.total == 2002) - 0.01 * action @ action)[2:]) > 0.95


@pytest.mark.learning
def test_the_defaults_find_a_prize_behind_a_wall():
    assert score(CRPN("MlpPolicy", make_vec_env(Search, 4), seed=0).learn(24_576), Search, 4) > 150
