"""What people do with SB3's models from outside: copying, watching and editing them, and habits from other algorithms."""

import copy
import pickle
import threading

import cloudpickle
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.env_util import make_vec_env

from sb3_crpn import CRPN
from tests.helpers import Hook, Masked, Toy, logged, same, state_of

pytestmark = pytest.mark.usefixtures("few_states")


@pytest.mark.parametrize(
    "duplicate", [lambda model: pickle.loads(cloudpickle.dumps(model)), copy.deepcopy], ids=["pickle", "copy"]
)
@pytest.mark.parametrize("settings", [{}, dict(memory=True), dict(critic="value")], ids=str)
@pytest.mark.parametrize("steps", [0, 16 * 8], ids=["new", "trained"])
def test_a_copied_model_takes_the_same_updates(duplicate, settings, steps):
    model, states = CRPN("MlpPolicy", Toy(), n_steps=16, seed=0, **settings).learn(steps), []
    for each in (duplicate(model), model):
        each.set_random_seed(1)
        states.append(state_of(each.learn(32)))
    assert same(*states)


@pytest.mark.parametrize("name", ["log_std", "action_net"])
def test_a_parameter_or_layer_that_a_callback_replaces_plays_from_the_next_step(name):
    model, donor = (CRPN("MlpPolicy", Toy(), n_steps=16, policy_kwargs=dict(log_std_init=-5.0), seed=0) for _ in range(2))
    donor.policy.log_std.data.fill_(3.0), donor.policy.action_net.bias.data.fill_(9.0)
    model.learn(16, Hook(lambda _: setattr(model.policy, name, getattr(donor.policy, name))))
    sizes = np.abs(model.rollout_buffer.actions).max((1, 2))
    assert sizes[0] < 0.1 and sizes[1:].mean() > 5


@pytest.mark.parametrize("activation", [th.nn.Tanh, th.nn.ELU])
def test_hooks_on_the_policy_fire_at_each_step_and_change_nothing(activation):
    plain, watched = (CRPN("MlpPolicy", Toy(), n_steps=16, seed=0, policy_kwargs=dict(activation_fn=activation)) for _ in "ab")
    calls = []
    watched.policy.register_forward_hook(lambda *_: calls.append(watched.num_timesteps))
    for each in (plain, watched):
        each.set_random_seed(1)
        each.learn(32)
    assert set(calls) >= set(range(32)) and same(state_of(plain), state_of(watched))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("change", [lambda x: x + th.rand_like(x), lambda x: x - th.rand_like(x), th.zeros_like])
def test_arithmetic_on_the_state_dict_leaves_the_need_for_masks_alone(masked, change):
    model = CRPN("MlpPolicy", Masked(spaces.Discrete(3)) if masked else Toy(), n_steps=8).learn(8)
    model.policy.load_state_dict({key: change(value) for key, value in model.policy.state_dict().items()})
    if masked:
        with pytest.raises(ValueError, match="action_masks"):
            model.predict(np.zeros(4))
    elif change is not th.zeros_like:
        assert model.predict(np.zeros(4), deterministic=True)[0].shape == (2,)


@pytest.mark.parametrize("memory", [False, True])
def test_a_board_of_small_integers_trains(algorithm, memory):
    env = Toy(spaces.MultiDiscrete([3] * 9, np.int8), spaces.MultiDiscrete([9, 100], np.int8))
    assert not logged(algorithm("MlpPolicy", env, n_steps=16, memory=memory), 16)[0]["train/update_skipped"]


def test_a_choice_with_no_legal_value_is_free_as_in_maskable_ppo():
    env = Toy(action_space=spaces.MultiDiscrete([3, 2]))
    env.action_masks = lambda: [0, 1, 0, env.age % 2, 0]
    model = CRPN("MlpPolicy", env, n_steps=32, seed=0).learn(64)
    assert set(map(tuple, model.rollout_buffer.actions[:, 0].tolist())) == {(1, 0), (1, 1)}
    assert model.predict(np.zeros((2, 4)), action_masks=[[0, 0, 1, 0, 1], [0] * 5])[0][0].tolist() == [2, 1]


@pytest.mark.parametrize("n_envs", [1, 8])
def test_n_steps_as_sac_means_it_draws_a_warning(n_envs):
    with pytest.warns(UserWarning, match="n_steps=3.*SAC.*gae_lambda"):
        CRPN("MlpPolicy", make_vec_env(Toy, n_envs), n_steps=3)


def test_recurrent_ppos_habits_name_memory():
    policy, obs, state = CRPN("MlpPolicy", Toy(), memory=True).policy, th.zeros(1, 4), (th.zeros(1, 1, 1),) * 2
    for habit in (
        lambda: CRPN(RecurrentActorCriticPolicy, Toy()),
        lambda: policy.predict_values(obs, state, th.ones(1)),
        lambda: policy.get_distribution(obs, lstm_states=state, episode_starts=th.ones(1)),
        lambda: policy.obs_to_tensor(np.zeros(4)),
    ):
        with pytest.raises(ValueError, match="memory=True"):
            habit()


@pytest.mark.filterwarnings("ignore:As shared layers")
def test_net_arch_as_older_tutorials_write_it():
    model = CRPN("MlpPolicy", Toy(), policy_kwargs=dict(net_arch=[dict(pi=[5], vf=[7])]))
    assert (model.policy.action_net.in_features, model._parts.critic.network.layers) == (5, [7])
    with pytest.raises(ValueError, match="shared layers"):
        CRPN("MlpPolicy", Toy(), policy_kwargs=dict(net_arch=[8, dict(pi=[5], vf=[7])]))


def test_models_that_train_in_threads_leave_torchs_settings_as_they_were():
    def settings():
        return th.backends.cuda.flash_sdp_enabled(), th.backends.cudnn.enabled, th.get_num_threads()

    before, threads = (
        settings(),
        [threading.Thread(target=CRPN("MlpPolicy", Toy(), n_steps=16).learn, args=[96]) for _ in "abc"],
    )
    for method in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            method(thread)
    assert settings() == before
