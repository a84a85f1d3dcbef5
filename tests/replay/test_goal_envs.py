"""The conventions of environments with goals, and of the wrappers round them."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from benchmarks.goals import ShortCut
from sb3_crpn import CRPN
from tests.helpers import contents
from tests.replay.test_hindsight import Line, relabelled

pytestmark = pytest.mark.usefixtures("few_states")


class Walk(Line):
    """From cell to cell. Only the very cell of the goal pays, and ends the episode."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.place.round() + 0.1, self.goal.round() + 0.1
        return self.observe(), {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (achieved_goal != desired_goal).any(-1)

    def step(self, action):
        self.place, self.age = (self.place + np.sign(action)).round().clip(-3, 3) + 0.1, self.age + 1
        reward = self.compute_reward(self.place, self.goal, {})
        return self.observe(), reward, bool(reward == 0), self.age == 10, {}


def trained(env, steps=256):
    return CRPN("MultiInputPolicy", env, n_critic_updates=1, hessian=None, seed=0).learn(steps)


@pytest.mark.parametrize("shown", ["at once", "a step later"])
def test_a_goal_may_move_once_it_is_reached(shown):
    class Tour(Walk):
        def step(self, action):
            obs, reward, reached, *rest = super().step(action)
            self.goal = (self.goal + reached * np.sign(0.5 - self.goal)).round() + 0.1
            return self.observe() if shown == "at once" else obs, reward, False, *rest

    assert trained(Tour(), 512)._n_updates == 2


def not_implemented(self, achieved_goal, desired_goal, info):
    raise NotImplementedError


@pytest.mark.parametrize("vectorize", [DummyVecEnv, lambda makers: SubprocVecEnv(makers, "fork")], ids=["here", "in a worker"])
@pytest.mark.parametrize(
    "method", [not_implemented, lambda self, a, b, info: info.get("crashed", False), lambda self, a, b, info: False]
)
def test_ends_are_inferred_where_compute_terminated_takes_no_batch(method, vectorize):
    env = vectorize([type("Single", (Walk,), dict(compute_terminated=method))])
    arrived, wanted, _, _, ends = relabelled(trained(env))
    env.close()
    np.testing.assert_array_equal(ends, (arrived == wanted).ravel())


def test_last_observations_are_exact_under_vec_normalize_even_if_it_clips_them():
    steps = contents(trained(VecNormalize(DummyVecEnv([Walk] * 2), clip_obs=1.0), 512).replay_buffer)
    np.testing.assert_array_equal(
        steps["terminated"], np.equal(*(steps["next_obs"][key] for key in ("achieved_goal", "desired_goal"))).ravel()
    )


@pytest.mark.parametrize("stack", [lambda: VecFrameStack(DummyVecEnv([Walk]), 2), lambda: FrameStackObservation(Walk(), 2)])
def test_stacked_goals_are_named(stack):
    with pytest.raises(ValueError, match=r"stack.*hindsight=False"):
        trained(stack())


def test_what_cannot_be_desired_is_no_goal_in_hindsight():
    class Near(ShortCut):
        observation_space = spaces.Dict(ShortCut.observation_space.spaces | dict(desired_goal=spaces.Discrete(5)))

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.goal = 3
            return self.observe(), {}

    model = trained(Near())
    ids = model.replay_buffer.steps()
    obs = model.replay_buffer.observations(ids)
    assert obs["achieved_goal"].max() > 4
    desired = model._hindsight().relabelled(obs, ids)["desired_goal"]
    np.testing.assert_array_equal(desired, np.where(obs["achieved_goal"] > 4, 3, obs["achieved_goal"]))
