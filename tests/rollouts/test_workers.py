"""Acting in workers, with Ray's part played by a loop."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_crpn import CRPN
from sb3_crpn.rollouts.workers import Player
from tests.helpers import Masked, Toy, collect, same, state_of

pytestmark = pytest.mark.usefixtures("few_states")


class InTurn(DummyVecEnv):
    def __init__(self, env_fns, sizes):
        super().__init__(env_fns)
        firsts = np.cumsum([0, *sizes[:-1]]).tolist()
        shares = [self.envs[first : first + size] for first, size in zip(firsts, sizes, strict=True)]
        self.players = [
            Player(DummyVecEnv([lambda e=e: e for e in share]), first) for share, first in zip(shares, firsts, strict=True)
        ]

    def reset(self):
        obs = super().reset()
        for player in self.players:
            player.saw(obs[player.first : player.first + player.venv.num_envs], dones=True)
        return obs

    def _play(self, order):
        return [segment for player in self.players for segment in player.play(order)]


@pytest.mark.parametrize("sampling", [dict(n_steps=9), dict(n_episodes=7)])
@pytest.mark.parametrize(
    ("policy", "make"),
    [
        ("MlpPolicy", lambda: Toy(spaces.Box(-1, 1, (37,)), truncate=True)),
        ("MlpPolicy", lambda: Masked(spaces.Discrete(3))),
        ("MlpPolicy", lambda: Masked(spaces.MultiDiscrete([2, 3]))),
        ("CnnPolicy", lambda: Toy(spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.Discrete(2), length=2)),
    ],
)
def test_the_weights_do_not_depend_on_how_the_environments_are_shared_out(policy, make, sampling):
    settings = dict(act_in_workers=True, hessian=None, seed=0, **sampling)
    settings["policy_kwargs"] = dict(features_extractor_kwargs=dict(features_dim=8)) if policy == "CnnPolicy" else {}
    assert same(*(state_of(CRPN(policy, InTurn([make] * 5, sizes), **settings).learn(60)) for sizes in ([5], [1, 3, 1])))


def test_the_actions_are_the_present_policys():
    model = CRPN("MlpPolicy", InTurn([lambda: Toy(length=1)] * 4, [2, 2]), n_steps=500, act_in_workers=True, device="cpu")
    model.policy.action_net.weight.data.normal_(0, 0.3)
    steps = collect(model).steps
    normal = model.policy.get_distribution(steps.obs).distribution
    noise = ((steps.actions - normal.loc) / normal.scale).detach()
    assert th.allclose(noise.view(4, -1).cov(), th.eye(4), atol=0.15) and noise.mean().abs() < 0.05


def test_whole_episodes_waste_no_step_and_favour_no_length():
    env = InTurn([lambda n=n: Toy(length=n) for n in (2, 5, 11)], [2, 1])
    model = CRPN("MlpPolicy", env, n_episodes=7, act_in_workers=True).learn(1)
    assert [each.total for each in env.envs] == [6, 10, 22] and model.num_timesteps == model.rollout_buffer.buffer_size == 38


def test_an_endless_episode_is_an_error_at_the_cap():
    with pytest.raises(ValueError, match="max_episode_steps=50"):
        CRPN(
            "MlpPolicy", InTurn([lambda: Toy(length=np.inf)], [1]), n_episodes=2, max_episode_steps=50, act_in_workers=True
        ).learn(1)


def test_any_other_environment_is_refused(algorithm):
    with pytest.raises(ValueError, match=r"needs a .*RayVecEnv, not a DummyVecEnv"):
        algorithm("MlpPolicy", Toy(), act_in_workers=True)
