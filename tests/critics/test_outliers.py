import itertools

import numpy as np
import pytest
from gymnasium.spaces import Box

from sb3_crpn import CRPN
from sb3_crpn.critics.outliers import RewardLimit
from tests.helpers import Copy, act, bandits, follow, following_error, learned, score


def seen(*rollouts):
    limit = RewardLimit()
    for wild in rollouts:
        limit = limit.after(np.append(np.resize([-0.01, 0, 0, 0.01], 1000 - len(wild)), wild))
    return limit


def test_a_rare_prize_stands_out_at_once_and_counts_in_full_as_it_recurs():
    assert [seen(*[[50.0]] * count).clip(np.array([50.0])).item() for count in range(1, 6)] == [1, 3, 9, 27, 50]
    assert seen(*[[50.0]] * 5, *[[]] * 100).clip(np.array([50.0])) == 50
    assert RewardLimit().after(rewards := np.append(np.zeros(999), 500.0)).clip(rewards)[-1] == 500


@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_an_offset_moves_the_bounds_with_it(offset):
    rewards = np.append(np.random.normal(size=999), 1e5)
    plain, moved = (RewardLimit().after(each).clip(each) for each in (rewards, rewards + offset))
    assert moved == pytest.approx(plain + offset) and plain[-1] < 1e3


def test_a_glitch_that_came_before_all_other_rewards_is_clipped_once_they_come():
    alone = RewardLimit().after(np.append(np.zeros(999), 1e9))
    assert alone.after(np.ones(9)).has_fallen_from(alone) and not seen([1e9]).has_fallen_from(seen([]))


@pytest.mark.learning
@pytest.mark.parametrize("sign", [1, -1], ids=["loss", "prize"])
def test_a_rare_event_counts_for_its_expectation(sign):
    """Of an action u in 0 to 1, the usual reward is u and the mean -9 u, or both their opposites."""
    env = bandits(
        lambda obs, action, rng: sign * (action[0] - 100 * (rng.random() < 0.1 * action[0])), actions=Box(0, 1, (1,))
    )
    assert act(CRPN("MlpPolicy", env, seed=0).learn(8192)).mean() == pytest.approx(float(sign < 0), abs=0.15)


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize(("times", "size", "steps"), [((100, 700, 701, 1500), -1e9, 8192), ((100, 700), 1e4, 10_240)])
def test_a_few_wild_rewards_do_no_lasting_harm(times, size, steps):
    clock = itertools.count()
    env = bandits(lambda *args: size if next(clock) in times else follow(*args))
    assert following_error(CRPN("MlpPolicy", env, seed=0).learn(steps)) < 0.1


@pytest.mark.learning
@pytest.mark.parametrize("settings", [{}, dict(critic="value"), dict(use_critic=False)])
@pytest.mark.parametrize(("when", "size"), [(10, 1e6), (600, -1e30)])
def test_one_outlying_reward_does_not_hold_learning_back(settings, when, size):
    clock = itertools.count(1)

    class Glitch(Copy):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, size if next(clock) == when else reward, *rest

    assert score(learned(Glitch, 4096, **settings), Copy) > -0.05
