import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_crpn import CRPN
from tests.helpers import Toy, bandits


@pytest.mark.learning
def test_the_value_of_each_choice_is_its_reward_in_the_environments_units(tmp_path):
    env = VecNormalize(bandits(lambda obs, action, rng: 100 + 20 * action * obs[0], actions=spaces.Discrete(3)))
    model, obs = CRPN("MlpPolicy", env, seed=0).learn(2048), env.normalize_obs(np.float32([[0.5], [-0.5]]))
    np.testing.assert_allclose(found := model.action_values(obs), [[100, 110, 120], [100, 90, 80]], atol=2)
    np.testing.assert_allclose(model.action_values(obs, [2, 1]), found[[0, 1], [2, 1]], atol=1e-3)
    assert model.action_values(obs[0], action_masks=[True, True, False]) == pytest.approx([*found[0, :2], -np.inf])
    with pytest.raises(ValueError, match="whole numbers within Discrete"):
        model.action_values(obs, [3, 0])
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="VecNormalize"):
        CRPN.load(tmp_path / "model").action_values(obs)


@pytest.mark.learning
def test_continuous_actions_are_valued_in_their_own_units_one_or_many():
    env = bandits(lambda obs, action, rng: -((action[0] - 2) ** 2), actions=spaces.Box(0, 4, (1,)))
    model = CRPN("MlpPolicy", env, seed=0).learn(3072)
    np.testing.assert_allclose(model.action_values([0.0], [[1], [2], [3.5]]), [-1, 0, -2.25], atol=0.15)
    assert np.shape(model.action_values([0.0], [2.0])) == ()
    with pytest.raises(ValueError, match=r"action_values\(obs, actions\)"):
        model.action_values([0.0])


def test_with_memory_the_values_follow_the_state():
    model, obs = CRPN("MlpPolicy", Toy(action_space=spaces.Discrete(2)), memory=True, n_steps=32).learn(32), np.zeros(4)
    fresh, state = model.action_values(obs), model.predict(np.ones(4))[1]
    assert fresh.shape == (2,) and (fresh != model.action_values(obs, state=state)).all()
    assert (fresh == model.action_values(obs, state=state, episode_start=True)).all()


def test_the_value_critic_says_that_it_has_none():
    with pytest.raises(ValueError, match='critic="action_value"'):
        CRPN("MlpPolicy", Toy(), critic="value").action_values(np.zeros(4), np.zeros(2))
