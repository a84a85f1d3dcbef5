import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from benchmarks.drawn import Goal
from benchmarks.drawn.logs import episode
from benchmarks.goals import ShortCut
from benchmarks.training import evaluate
from sb3_crpn import CRPN
from tests.helpers import Toy, sampler_of


class Line(gym.Env):
    """A point moves towards a goal, and pays for its effort, which only the info tells. Beyond 3 it crashes, for 5 more."""

    observation_space = spaces.Dict({key: spaces.Box(-9, 9, (1,)) for key in ("observation", "achieved_goal", "desired_goal")})
    action_space = spaces.Box(-1, 1, (1,))

    def observe(self):
        return dict(observation=self.place.copy(), achieved_goal=self.place.copy(), desired_goal=self.goal)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.place, self.goal), self.age = np.float32(self.np_random.uniform(-3, 3, (2, 1))), 0
        return self.observe(), {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (np.abs(achieved_goal - desired_goal)[..., 0] > 0.1) - [each["effort"] for each in info]

    def step(self, action):
        self.place, self.age, info = self.place + action, self.age + 1, dict(effort=abs(float(action[0])) / 10)
        reward, crashed = self.compute_reward(self.place, self.goal, [info])[0], bool(abs(self.place[0]) > 3)
        return self.observe(), reward - 5 * crashed, crashed or self.ends(self.place, self.goal), self.age == 10, info

    def ends(self, place, goal):
        return False


class EndingLine(Line):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.abs(achieved_goal - desired_goal)[..., 0] <= 0.1

    def ends(self, place, goal):
        return bool(self.compute_terminated(place, goal, None))


def relabelled(model):
    """Some relabelled steps: where each arrived, its goal, its action, its reward and its termination."""
    (ids, is_step, rewards, ends, goals), replay = sampler_of(model).segments(2000), model.replay_buffer
    ids, goals, rewards, ends = (each[is_step & (goals >= 0)] for each in (ids, goals, rewards, ends))
    arrived, wanted = (replay.observations(each)["achieved_goal"] for each in (replay.following(ids), goals))
    return arrived, wanted, replay.at(ids).actions, rewards, ends


@pytest.mark.parametrize(
    ("task", "vectorize", "memory"),
    [(Line, DummyVecEnv, True), (EndingLine, DummyVecEnv, False), (Line, lambda makers: SubprocVecEnv(makers, "fork"), False)],
)
def test_relabelled_steps_get_the_environments_rewards_and_ends_also_from_a_saved_replay(task, vectorize, memory, tmp_path):
    env = VecNormalize(vectorize([task] * 2))
    first, second = (CRPN("MultiInputPolicy", env, memory=memory, n_critic_updates=2, seed=0) for _ in range(2))
    first.learn(512).save_replay_buffer(tmp_path / "replay")
    second.load_replay_buffer(tmp_path / "replay")
    arrived, wanted, actions, rewards, ends = (each.ravel() for each in relabelled(second))
    env.close()
    reached, crashed = np.abs(arrived - wanted) <= 0.1, np.abs(arrived) > 3
    assert 0.1 < reached.mean() < 0.9 and crashed.any()
    np.testing.assert_allclose(rewards, reached - 1 - np.abs(actions) / 10 - 5 * crashed, atol=1e-4)
    np.testing.assert_array_equal(ends, crashed | (reached & (task is EndingLine)))


@pytest.mark.parametrize(
    "kind", [{}, dict(discrete_obs_space=True), dict(image_obs_space=True), dict(continuous=True)], ids=str
)
def test_a_goal_that_ends_played_episodes_ends_relabelled_ones_and_only_there(kind):
    model = CRPN("MultiInputPolicy", BitFlippingEnv(3, max_steps=6, **kind), critic="action_value", n_critic_updates=1, seed=0)
    arrived, wanted, _, rewards, ends = relabelled(model.learn(1))
    np.testing.assert_array_equal(ends, (arrived == wanted).reshape(len(ends), -1).all(1))
    np.testing.assert_array_equal(rewards, ends - 1.0)


def test_hindsight_fades_once_the_episodes_that_survive_reach_their_goals():
    def share_after(rule):
        """Every third episode runs off the line."""
        model = CRPN("MultiInputPolicy", Line(), seed=0)
        episodes = [episode(Line(), rule if seed % 3 else lambda obs: np.float32([1]), seed) for seed in range(60)]
        assert sum(each["terminations"][-1] for each in episodes) == 20
        for each in episodes:
            each["observations"] = {
                key: np.stack([obs[key] for obs in each["observations"]]) for key in each["observations"][0]
            }
            each["infos"] = [dict(effort=abs(float(action[0])) / 10) for action in each["actions"]]
        model.replay_buffer.add_episodes(episodes)
        return model._hindsight().share

    assert share_after(lambda obs: np.clip(obs["desired_goal"] - obs["observation"], -1, 1)) < 0.01
    assert share_after(lambda obs: np.float32([0])) > 0.6


def test_a_goal_is_one_of_its_own_episodes_future():
    model = CRPN("MultiInputPolicy", make_vec_env(Line, 3), n_critic_updates=1).learn(1)
    replay, ids = model.replay_buffer, model.replay_buffer.steps()
    goals = model._hindsight().later_goals(ids, np.random.default_rng(0))
    own, theirs = replay.at(ids), replay.at(goals)
    assert (own.obs["desired_goal"] == theirs.obs["desired_goal"]).all()
    assert set(theirs.times - own.times) == set(range(1, 11))


@pytest.mark.parametrize(
    ("weights", "dense", "kept"),
    [([1, 0, 1], False, [0, 1, 0]), ([0.06, 0.06, 0.06], False, [0, 0, 0]), ([1, 1e-6, 0.05], True, [0, 1, 0])],
)
def test_parts_of_a_goal_stay_as_they_were_if_no_reward_depends_on_them_even_together(weights, dense, kept):
    class Jumps(gym.Env):
        observation_space = spaces.Dict({key: spaces.Box(0, 1, (3,)) for key in ("achieved_goal", "desired_goal")})
        action_space = spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return self.step(0)[0], {}

        def compute_reward(self, achieved_goal, desired_goal, info):
            distance = np.abs(achieved_goal - desired_goal) @ weights
            return -1.0 * (distance if dense else distance > 0.1)

        def step(self, action):
            obs = dict(achieved_goal=np.float32(self.np_random.uniform(0.1, 1, 3)), desired_goal=np.zeros(3, np.float32))
            return obs, self.compute_reward(*obs.values(), None), False, False, {}

    model = CRPN("MultiInputPolicy", Jumps(), n_critic_updates=1, seed=0).learn(1)
    ids = model.replay_buffer.steps()
    goals = model._hindsight().relabelled(model.replay_buffer.observations(ids), ids)["desired_goal"]
    np.testing.assert_array_equal((goals < 1e-3 if dense else goals == 0).mean(0), kept)


@pytest.mark.slow
@pytest.mark.learning
def test_the_defaults_flip_twelve_bits():
    model = CRPN("MultiInputPolicy", BitFlippingEnv(12, max_steps=12), seed=0).learn(8192)
    assert evaluate(model, "Twelve bits", 0, 50) >= 0.9


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize(("draw", "facts"), [(0, dict(risky=False)), (3, dict(risky=True, rewards=[None, None]))], ids=str)
def test_the_defaults_reach_a_goal_and_pass_up_a_risk_under_a_dense_reward(draw, facts):
    task, model = Goal(draw), CRPN("MultiInputPolicy", Goal(draw), seed=0)
    if not task.risky:  # paid on arrival
        for each in (task, model.env.envs[0].unwrapped):
            each.away, each.there, each.stops, each.penalty = Goal.CONVENTIONS[2]
    model.learn(task.steps * (1 + task.risky))
    assert facts.items() <= task.facts.items() and task.score(lambda obs: model.predict(obs, deterministic=True)[0]) > 0.7


@pytest.mark.learning
def test_the_defaults_pass_up_a_short_cut_that_only_hindsight_finds_safe():
    model = CRPN("MultiInputPolicy", ShortCut(), seed=0).learn(10_240)
    places, goals = np.triu_indices(8, 1)
    obs = dict(observation=places[goals >= 4], achieved_goal=places[goals >= 4], desired_goal=goals[goals >= 4])
    assert (model.predict(obs, deterministic=True)[0] == 1).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda env: gym.wrappers.TransformReward(env, lambda reward: reward + 1), "disagrees with the rewards"),
        (lambda env: gym.wrappers.TransformReward(env, lambda reward: reward or 10), "disagrees with the rewards"),
        (lambda env: setattr(env, "compute_reward", lambda *_: -1.0) or env, "for each row"),
        (lambda env: setattr(env, "compute_reward", lambda a, b, info: info["key"]) or env, "array of infos"),
    ],
)
def test_a_compute_reward_that_cannot_be_used_is_an_error_until_hindsight_is_off(change, message):
    model = CRPN("MultiInputPolicy", change(ShortCut()), n_critic_updates=1, seed=0)
    with pytest.raises(ValueError, match=f"{message}.*hindsight=False"):
        model.learn(1)
    model.hindsight = False
    assert model.learn(1)._n_updates == 1


def test_it_says_when_it_is_on_and_names_itself_to_users_of_her(capsys):
    for settings, on in [({}, True), (dict(hindsight=False), False), (dict(critic="value"), False)]:
        CRPN("MultiInputPolicy", ShortCut(), verbose=1, **settings)
        assert ("Using hindsight" in capsys.readouterr().out) == on
    for settings in (dict(replay_buffer_class=HerReplayBuffer), dict(replay_buffer_kwargs=dict(n_sampled_goal=4))):
        with pytest.raises(TypeError, match="'hindsight'"):
            CRPN("MultiInputPolicy", ShortCut(), **settings)
    with pytest.raises(ValueError, match="compute_reward"):
        CRPN("MlpPolicy", Toy(), hindsight=True)
