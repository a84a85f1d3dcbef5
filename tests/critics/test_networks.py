"""The action-value critic's network: its size, and the user's extractor."""

import subprocess
import sys

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_crpn import CRPN
from tests.helpers import ROOT, Bandit, Toy, act, bandits


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        (dict(policy_kwargs=dict(net_arch=dict(pi=[4], qf=[600, 9, 7], vf=[5]))), [600, 9, 7]),
        (dict(policy_kwargs=dict(net_arch=dict(pi=[4], vf=[5]))), [5]),
        (dict(policy_kwargs=dict(net_arch=[6, 3])), [6, 3]),
        (dict(policy_kwargs=dict(net_arch=[])), [128, 128]),
        (dict(n_critic_updates=256), [128, 128]),
    ],
)
def test_the_critic_is_sized_and_keeps_its_size(settings, layers, tmp_path):
    CRPN("MlpPolicy", Toy(), n_steps=8, **settings).learn(8).save(tmp_path / "model")
    network = CRPN.load(tmp_path / "model", n_critic_updates=1, critic="auto")._parts.critic.network
    assert [each.normalized_shape[0] for each in network.body if isinstance(each, th.nn.LayerNorm)] == layers
    assert network.values.count > 0


def test_an_unknown_key_of_net_arch_is_refused():
    with pytest.raises(ValueError, match=r"'q'.*'qf'"):
        CRPN("MlpPolicy", Toy(), policy_kwargs=dict(net_arch=dict(pi=[4], q=[4])))


@pytest.mark.learning
@pytest.mark.parametrize(
    "space", [spaces.Box(0, 29, (2,), np.int64), spaces.Box(-1000, 1000, (2,))], ids=["int", "loose float"]
)
def test_ids_reach_both_copies_of_the_users_extractor_unchanged_and_are_learned(space, tmp_path):
    best, seen = np.random.default_rng(1).choice([-0.6, 0.6], 30), []

    class Table(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 16)
            self.rows = th.nn.Embedding(30, 16)

        def forward(self, obs):
            seen.append(obs.numpy().copy())
            return self.rows(obs[:, 0].long())

    env = bandits(
        lambda obs, action, rng: -((action[0] - best[int(obs[0])]) ** 2),
        lambda rng: np.array([rng.integers(30), rng.uniform(20, 29)], space.dtype),
        space,
    )
    model = CRPN("MlpPolicy", env, seed=0, policy_kwargs=dict(features_extractor_class=Table)).learn(4096)
    assert set(np.concatenate(seen)[:, 0]) == set(range(30)) and (abs(seen[-1][:, 1].mean()) < 1) == (space.dtype.kind == "f")
    assert np.abs(act(model, np.c_[range(30), [25] * 30]).ravel() - best).mean() < 0.15
    assert not set(model._parts.critic.network.parameters()) & set(model.policy.parameters())


@pytest.mark.parametrize("shape", [(3,), (3, 2, 2)])
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.float16])
def test_a_box_of_any_dtype_is_learned_as_float32_is(dtype, shape):
    def values(dtype):
        env = Bandit(
            lambda obs, action, rng: float(obs.flat[0]) * action[0],
            lambda rng: rng.integers(2, size=shape).astype(dtype),
            spaces.Box(0, 1, shape, dtype),
        )
        model = CRPN("MlpPolicy", env, n_steps=16, seed=0).learn(32)
        return model.action_values(np.ones(shape, dtype), [[-1], [1]])

    np.testing.assert_allclose(values(dtype), values(np.float32), atol=1e-3)


def test_very_many_states_train():
    env, small = Toy(spaces.Discrete(100_000)), dict(net_arch=[2])
    assert CRPN("MlpPolicy", env, n_steps=64, n_critic_updates=1, hessian=None, policy_kwargs=small).learn(1)._n_updates == 1


@pytest.mark.skipif(sys.platform != "linux", reason="the unit of ru_maxrss")
def test_memory_does_not_grow_with_a_round_of_wide_samples():
    script = """
import resource
from gymnasium.spaces import Box
from sb3_crpn import CRPN
from tests.helpers import Toy
model = CRPN("MlpPolicy", Toy(Box(-1, 1, (30_000,))), n_steps=128, policy_kwargs=dict(net_arch=[4]))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
model.learn(1)
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 500 * 1024  # 8,192 samples would be 940 MiB
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
