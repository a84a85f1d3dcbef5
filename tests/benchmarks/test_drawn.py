"""The drawn tasks' best policies, against rivals."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_checker import check_env

from benchmarks.drawn import FAMILIES, Goal, Table, Tend


def tending(task, which, gain):
    return task.action(which, -gain * task.levels[which] / task.reach, task.lamp)


def rivals(task):
    """The best policy with a bias, with another gain, or with some choices changed."""
    space, rng = task.action_space, np.random.default_rng(0)
    if isinstance(task, Tend):
        gains = [(np.argmax, 0.7), (np.argmax, 1.4), (np.argmin, 1.0)]
        return [lambda pick=pick, gain=gain: tending(task, pick(abs(task.levels)), gain) for pick, gain in gains]
    if isinstance(space, spaces.Box):
        bias = 0.1 * rng.choice([-1, 1], space.shape)
        return [lambda: task.best() + bias, lambda: task.best() - bias, lambda: 0.7 * task.best(), lambda: 1.4 * task.best()]
    space.seed(0)
    usual = space.sample()
    return [lambda: space.sample() if rng.random() < 0.3 else task.best(), lambda: usual]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", FAMILIES)
def test_no_rival_beats_the_best_policy_which_is_far_from_doing_nothing(family, seed):
    task = FAMILIES[family](seed)
    task.episodes = min(task.episodes, max(1000 // task.length, 1))
    idle, best, *others = (task.mean_return(task.playing(rule)) for rule in [task.idle, task.best, *rivals(task)])
    shares = [task.share(each, idle, best) for each in others]
    assert best > idle and max(shares) < 1.02


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_seed_fixes_a_valid_task_and_another_gives_another(family):
    def returns(seed):
        task = FAMILIES[family](seed)
        task.episodes = 2
        return task.mean_return(task.playing(task.idle)), task.facts

    check_env(FAMILIES[family](2))
    assert returns(3) == returns(3) != returns(4)


@pytest.mark.parametrize("seed", range(3))
def test_no_change_of_a_tables_best_action_raises_its_exact_value(seed):
    task = Table(seed)
    own = np.arange(len(task.policy)), task.policy
    values = np.linalg.solve(np.eye(len(task.policy)) - 0.99 * task.moves[own], task.rewards[own])
    assert (task.rewards + 0.99 * task.moves @ values <= values[:, None] + 1e-6).all()


def test_a_dash_is_never_worth_it():
    for task in [task for task in map(Goal, range(30)) if task.risky]:
        task.episodes = 100

        def dashing(task=task):
            return np.append(task.best()[:-1], 1) if task.age == 0 else task.best()

        assert task.mean_return(task.playing(dashing)) < task.mean_return(task.playing(task.best))
