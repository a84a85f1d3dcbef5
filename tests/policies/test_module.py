"""The policy as an ordinary torch module."""

import io

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy

from sb3_crpn import CRPN
from tests.helpers import Toy, same, state_of

BOX = spaces.Box(5, 9, (4,))
CASES = [
    ("MlpPolicy", BOX),
    (ActorCriticPolicy, BOX),
    (MultiInputActorCriticPolicy, spaces.Dict(a=BOX, b=spaces.Box(-9, 0, (2,)))),
]


def trained(policy, space):
    return CRPN(policy, Toy(space, spaces.Box(0, 6, (2,))), n_steps=32, seed=0, device="cpu").learn(64).policy


def outputs(policy, obs):
    return th.cat(policy(obs, deterministic=True)[:2], dim=1)


@pytest.mark.parametrize(("policy", "space"), CASES)
def test_a_policy_of_any_class_saves_alone_and_pickles(policy, space, tmp_path):
    original, file = trained(policy, space), io.BytesIO()
    original.save(tmp_path / "policy")
    type(original).load(tmp_path / "policy", "cpu").save(tmp_path / "again")
    th.save(original, file)
    file.seek(0)
    obs = original.obs_to_tensor(space.sample())[0]
    for copy in (type(original).load(tmp_path / "again", "cpu"), th.load(file, weights_only=False)):
        assert th.allclose(outputs(copy, obs), outputs(original, obs), atol=1e-5)


@pytest.mark.parametrize(("policy", "space"), CASES[::2])
def test_a_policy_exports_with_its_scaling(policy, space, monkeypatch):
    class Deterministic(th.nn.Module):
        def __init__(self):
            super().__init__()
            self.policy = trained(policy, space)

        def forward(self, obs):
            return outputs(self.policy, obs)

    monkeypatch.setattr(th.distributions.Distribution, "_validate_args", False)
    module = Deterministic()
    first, second = (module.policy.obs_to_tensor(space.sample())[0] for _ in range(2))
    assert th.allclose(th.export.export(module, (first,)).module()(second), module(second), atol=1e-5)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in module.modules())


def test_a_compiled_policy_trains_as_a_plain_one_and_saves(tmp_path):
    plain = CRPN("MlpPolicy", Toy(BOX), n_steps=16, seed=0).learn(32)
    model = CRPN("MlpPolicy", Toy(BOX), n_steps=16, seed=0)
    model.policy = th.compile(model.policy, backend="eager")
    model.learn(32).save(tmp_path / "model")
    model.set_parameters(str(tmp_path / "model"))
    assert same(state_of(plain), state_of(model)) and same(state_of(plain), state_of(CRPN.load(tmp_path / "model")))
    obs = plain.policy.obs_to_tensor(BOX.sample())[0]
    assert th.allclose(outputs(model.policy, obs), outputs(plain.policy, obs))


def test_state_dicts_can_be_averaged():
    policy = trained("MlpPolicy", BOX)
    mean = {key: th.stack([value, value]).mean(0) for key, value in policy.state_dict().items()}
    before = policy.predict(np.ones(4), deterministic=True)[0]
    policy.load_state_dict(mean)
    assert np.array_equal(policy.predict(np.ones(4), deterministic=True)[0], before)
