"""What differs between devices. Where there is a GPU, the other tests use it too, since the default device is "auto"."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_crpn import ACRPN, CRPN
from tests.helpers import Toy, actor_vector

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_saved_model_continues_on_the_other_device(algorithm, first, second, tmp_path):
    model = algorithm("MlpPolicy", Toy(), n_steps=16, device=first).learn(32)
    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model", Toy(), device=second)
    actions = [each.predict(np.ones(4), deterministic=True)[0] for each in (model, loaded)]
    np.testing.assert_allclose(*actions, atol=1e-5)
    assert loaded.learn(16, reset_num_timesteps=False)._n_updates == 3 and loaded.policy.device.type == second


@pytest.mark.parametrize("algorithm", [CRPN, ACRPN])
@pytest.mark.parametrize("action_space", [spaces.Box(-1, 1, (2,)), spaces.Discrete(3)])
@pytest.mark.parametrize("norm", ["fisher", "euclidean"])
def test_one_batch_gives_the_same_step_on_both_devices(algorithm, action_space, norm, tmp_path):
    env = Toy(action_space=action_space, reward=lambda env, action: float(np.ravel(action)[0]))
    # Shrinkage and the critic's minibatches draw random numbers, which differ between devices
    settings = dict(norm=norm, shrink_hessian=False, batch_size=256, alpha=100.0, policy_kwargs=dict(net_arch=[8]))
    source = algorithm("MlpPolicy", env, n_steps=256, seed=0, device="cpu", **settings).learn(512)
    source.save(tmp_path / "model")
    steps = []
    for device in ("cpu", "cuda"):
        model = algorithm.load(tmp_path / "model", env, device=device)
        model.set_logger(source.logger)
        model.rollout_buffer = copy.deepcopy(source.rollout_buffer)
        model.rollout_buffer.device = model.device
        model.replay_buffer = copy.deepcopy(source.replay_buffer)
        before = actor_vector(model)
        model.train()
        steps.append((actor_vector(model) - before).cpu())
    assert (steps[0] - steps[1]).norm() < 1e-2 * steps[0].norm()
