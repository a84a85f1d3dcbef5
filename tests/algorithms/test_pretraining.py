"""Learning from logs."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.drawn import Goal
from sb3_crpn import ACRPN, CRPN
from tests.actions.test_mixed import ORDER
from tests.helpers import GRID, Bandit, Toy, act, actor_vector, follow, following_error
from tests.replay.test_episodes import episode


class OnlySpaces(gym.Env):
    def __init__(self, actions=None):
        self.observation_space, self.action_space = spaces.Box(-1, 1, (1,)), actions or spaces.Box(-1, 1, (1,))

    def reset(self, **_):
        raise AssertionError("it was reset")


def one_step_logs(controller, pay=follow, count=1600):
    observations = np.random.uniform(-1, 1, (count, 1))
    steps = [(obs, action := controller(obs), pay(obs, action, None)) for obs in observations]
    return [
        dict(observations=[obs, obs], actions=[action], rewards=[reward], terminations=[True], truncations=[False])
        for obs, action, reward in steps
    ]


def pretrained(logs, env=None, **settings):
    model = CRPN("MlpPolicy", env or OnlySpaces(), seed=0, **settings)
    model.replay_buffer.add_episodes(logs)
    return model.pretrain()


@pytest.mark.learning
def test_a_deterministic_controller_is_copied_and_live_steps_then_leave_it_behind():
    model = pretrained(one_step_logs(lambda obs: -0.3 * obs), Bandit())
    assert np.abs(act(model) + 0.3 * GRID).mean() < 0.03 and model.compare_with_logs().amount_gap < 0.03
    assert following_error(model.learn(6144)) < 0.1


@pytest.mark.learning
def test_a_noisy_controller_is_improved_on_and_the_estimates_are_near_the_truth():
    model = pretrained(one_step_logs(lambda obs: np.clip(0.3 * obs + np.random.normal(0, 0.3), -1, 1)))
    found = model.compare_with_logs()
    assert following_error(model) < 0.1 and found.choice_gap is None  # the controller's mean is 0.21 away
    assert found.logged_return == pytest.approx(-0.09 - 0.4**2 / 3, abs=0.03)
    assert found.estimated_return == pytest.approx(-np.square(act(model) - 0.7 * GRID).mean(), abs=0.03)


@pytest.mark.slow
@pytest.mark.learning
def test_a_choice_that_was_seldom_logged_is_taken_where_it_paid():
    logs = one_step_logs(lambda _: np.random.choice(3, p=[0.7, 0.15, 0.15]), lambda obs, action, _: action == 1 + (obs[0] > 0))
    assert act(pretrained(logs, OnlySpaces(spaces.Discrete(3))), np.float32([[-0.6], [0.6]])).tolist() == [1, 2]


@pytest.mark.parametrize("settings", [{}, dict(memory=True)], ids=str)
@pytest.mark.parametrize("space", [ORDER, spaces.MultiBinary(2), spaces.Discrete(3)], ids=["mixed", "bits", "choice"])
def test_every_kind_of_action_is_served_with_masks_and_memory(space, settings, few_states):
    model, given = ACRPN("MlpPolicy", env := Toy(action_space=space), seed=0, **settings), episode(env, 40)
    masks = np.ones((40, 4 if isinstance(space, spaces.MultiBinary) else 3))
    model.replay_buffer.add_episodes([given | dict(action_masks=masks)])
    before = actor_vector(model)
    assert not th.equal(actor_vector(model.pretrain(2)), before) and 0 <= model.compare_with_logs().choice_gap <= 1
    with pytest.raises(ValueError, match="trained under action masks"):
        model.predict(np.zeros(4))


def test_another_models_steps_with_goals_train_one_under_vec_normalize(few_states):
    model = CRPN("MultiInputPolicy", VecNormalize(make_vec_env(lambda: Goal(0))), seed=0)
    model.replay_buffer.add_episodes(CRPN("MultiInputPolicy", Goal(0), seed=0).learn(1).replay_buffer.episodes())
    assert model.pretrain(2)._n_updates == 2 and model.get_vec_normalize_env().obs_rms["observation"].count > 500


def test_it_is_logged_and_learn_calls_it_for_a_new_model_only(tmp_path, few_states):
    model = CRPN("MlpPolicy", env := Toy(), n_steps=16, tensorboard_log=str(tmp_path), seed=0)
    model.replay_buffer.add_episodes([episode(env, 9)])
    assert model.learn(16, progress_bar=True)._n_updates == 3 + 1
    model.replay_buffer.add_episodes([episode(env, 9)])
    assert model.learn(16)._n_updates == 5
    keys = EventAccumulator(str(tmp_path / "CRPN_pretrain_1")).Reload().Tags()["scalars"]
    assert {"pretrain/amount_gap", "pretrain/estimated_return", "pretrain/logged_return"} <= set(keys)


def test_what_it_needs_is_named():
    with pytest.raises(ValueError, match="add_episodes"):
        CRPN("MlpPolicy", Toy()).pretrain()
    with pytest.raises(ValueError, match='critic="action_value"'):
        CRPN("MlpPolicy", Toy(), critic="value").pretrain()
    with pytest.raises(ValueError, match="call pretrain"):
        CRPN("MlpPolicy", Toy()).train(gradient_steps=100)
