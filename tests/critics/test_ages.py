"""When old steps count as new."""

import numpy as np
import pytest

from sb3_crpn import CRPN
from tests.helpers import Toy


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_during_a_search_no_step_is_old(weight, monkeypatch):
    model, samplers = CRPN("MlpPolicy", Toy(length=10**6), n_steps=8, seed=0).learn(8), []
    obs = np.zeros((3000, 4))
    model.replay_buffer.add(obs, obs, obs[:, :2], np.arange(3000.0), np.zeros(3000), [{}] * 3000)
    monkeypatch.setattr(model._parts.critic, "fit", lambda sampler, lesson: samplers.append(sampler) or 0.0)
    model._parts.search.weight = weight
    model.learn(8, reset_num_timesteps=False)
    assert (samplers[0].recent[0] <= model.replay_buffer.first) == bool(weight)
