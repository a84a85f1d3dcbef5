"""When old steps count as new."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_crpn import CRPN
from sb3_crpn.critics import ages, fitting
from sb3_crpn.critics.heads import Examples
from sb3_crpn.critics.q_network import QNetwork
from sb3_crpn.critics.soap import Soap
from tests.helpers import Toy


def share_after_fitting(old_returns):
    """Of 2,000 steps, the newer half have returns of half their one feature, and some noise."""
    actions = SimpleNamespace(n_inputs=0, n_outputs=1, heads=())
    network, states = QNetwork(spaces.Box(-3, 3, (1,)), None, [16], actions), th.randn(2000, 1)
    age = th.linspace(-1, 1, 2000).clamp(min=0)[:, None]
    returns = th.where(age > 0, old_returns(states / 2), states / 2) + 0.1 * th.randn(2000, 1)
    examples = Examples(states, states[:, :0], th.zeros(2000, 1, dtype=th.long), returns, age, {})
    fitting.fit(network, Soap(network), examples, th.randint(2000, (40_000,)), 200, 0.01)
    return ages.undated_share(network, examples, fitting.errors_of(network, examples))


def test_old_steps_count_as_new_unless_the_task_or_the_size_of_its_returns_has_changed():
    assert share_after_fitting(lambda returns: returns) > 0.7
    assert share_after_fitting(lambda returns: -returns) < 0.15
    assert share_after_fitting(lambda returns: 20 * returns) < 0.05


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_during_a_search_no_step_is_old(weight, monkeypatch):
    model, lessons = CRPN("MlpPolicy", Toy(length=10**6), n_steps=8, seed=0).learn(8), []
    obs = np.zeros((3000, 4))
    model.replay_buffer.add(obs, obs, obs[:, :2], np.arange(3000.0), np.zeros(3000), [{}] * 3000)
    monkeypatch.setattr(model._parts.critic, "fit", lambda sampler, lesson: lessons.append(lesson) or 0.0)
    model._parts.search.weight = weight
    model.learn(8, reset_num_timesteps=False)
    assert (lessons[0].aged <= model.replay_buffer.first) == bool(weight)
