"""Vector environments and policies that PPO trains with."""

import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.callbacks import EvalCallback, EveryNTimesteps
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnvWrapper, VecNormalize

from sb3_crpn import CRPN
from tests.helpers import Masked, Toy, same, state_of


class Through(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()


def toys(**kwargs):
    return make_vec_env(lambda: Toy(length=3, truncate=True, **kwargs), 2)


def test_an_adapter_round_something_that_is_no_vector_environment_trains(algorithm):
    class Simulator:
        def __init__(self, env):
            names = "num_envs observation_space action_space render_mode reset step_async step_wait seed"
            vars(self).update({name: getattr(env, name) for name in names.split()})

    assert same(
        *(state_of(algorithm("MlpPolicy", env, n_steps=8, seed=0).learn(32)) for env in (toys(), Through(Simulator(toys()))))
    )


@pytest.mark.parametrize("sampling", [dict(n_steps=8), dict(n_episodes=4)])
def test_nothing_that_an_environment_hands_over_is_kept(algorithm, sampling, few_states):
    class Refilling(VecEnvWrapper):
        def reset(self):
            self.out, self.lasts, self.episodes = (
                (self.venv.reset(), np.zeros(2, "f"), np.zeros(2, bool)),
                np.zeros((2, 4), "f"),
                [{}, {}],
            )
            return self.out[0]

        def step_wait(self):
            *arrays, infos = self.venv.step_wait()
            for target, array in zip(self.out, arrays, strict=True):
                target[:] = array
            for info, last, episode in zip(infos, self.lasts, self.episodes, strict=True):
                if "episode" in info:
                    last[:] = info["terminal_observation"]
                    episode.update(info["episode"])
                    info.update(terminal_observation=last, episode=episode)
            return *self.out, infos

    plain, refilled = (algorithm("MlpPolicy", env, seed=0, **sampling).learn(48) for env in (toys(), Refilling(toys())))
    assert same(state_of(plain), state_of(refilled))
    assert [each["r"] for each in plain.ep_info_buffer] == [each["r"] for each in refilled.ep_info_buffer]


@pytest.mark.parametrize("sampling", [dict(n_steps=8), dict(n_episodes=4)])
def test_counts_under_vec_normalize_are_not_rounded(sampling):
    model = CRPN(
        "MlpPolicy", VecNormalize(toys(observation_space=spaces.Box(0, 99, (3,), np.int64))), seed=0, **sampling
    ).learn(1)
    assert (model.rollout_buffer.observations % 1 != 0).all()


def test_masks_of_the_vector_environment_itself_are_obeyed():
    class Gate(Through):
        def action_masks(self):
            return [[False, True, False]] * self.num_envs

    model = CRPN("MlpPolicy", VecNormalize(Gate(toys(action_space=spaces.Discrete(3)))), n_steps=16).learn(1)
    assert (model.rollout_buffer.actions == 1).all()


@pytest.mark.parametrize("space", [spaces.Discrete(4), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)], ids=str)
@pytest.mark.parametrize("critic", ["value", "action_value"])
def test_maskable_ppos_policy_class_trains_and_sb3s_evaluation_callback_is_masked(space, critic, tmp_path):
    evaluation = EvalCallback(make_vec_env(lambda: Masked(space), 2), eval_freq=1, n_eval_episodes=2, verbose=0)
    model = CRPN(MaskableActorCriticPolicy, Masked(space), n_steps=8, critic=critic).learn(
        16, [EveryNTimesteps(8, evaluation)]
    )
    assert np.isfinite(evaluation.best_mean_reward) and "on_step" not in vars(evaluation)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"action_masks.*sb3_contrib.*evaluate_policy"):
        evaluate_policy(CRPN.load(tmp_path / "model"), model.env)


def test_a_mask_method_that_ends_a_worker_is_named():
    class Needy(Toy):
        def action_masks(self, player):
            return [True, True]

    env = SubprocVecEnv([lambda: Needy(action_space=spaces.Discrete(2))], "fork")
    with pytest.raises(ValueError, match=r"action_masks.*no argument.*use_masking=False"):
        CRPN("MlpPolicy", env).learn(1)


def test_a_squashed_policy_trains_in_the_units_that_predict_gives():
    class Squashed(ActorCriticPolicy):
        def _build(self, lr_schedule):
            self.action_dist, self._squash_output = SquashedDiagGaussianDistribution(1), True
            super()._build(lr_schedule)

    env = Toy(action_space=spaces.Box(10, 20, (1,)), length=1, reward=lambda _, action: -abs(action[0] - 17))
    model = CRPN(Squashed, env, n_steps=128, target_kl=0.1, policy_kwargs=dict(net_arch=[]), seed=0).learn(2048)
    assert model.predict(np.zeros(4), deterministic=True)[0] == pytest.approx(17, abs=0.7)
