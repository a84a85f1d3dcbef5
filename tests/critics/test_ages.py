"""When old steps count as new."""

import numpy as np
import pytest

from sb3_crpn import CRPN
from tests.helpers import Toy


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_during_a_search_no_step_is_old(weight, monkeypatch):
    model, lessons = CRPN("MlpPolicy", Toy(length=10**6), n_steps=8, seed=0).learn(8), []
    obs = np.zeros((3000, 4))
    model.replay_buffer.add(obs, obs, obs[:, :2], np.arange(3000.0), np.zeros(3000), [{}] * 3000)
    monkeypatch.setattr(model._parts.critic, "fit", lambda sampler, lesson: lessons.append(lesson) or 0.0)
    model._parts.search.weight = weight
    model.learn(8, reset_num_timesteps=False)
    assert (lessons[0].recent <= model.replay_buffer.first) == bool(weight)


@pytest.mark.parametrize(("length", "expected"), [(10, 1024), (400, 3456), (20_000, 8192)])
def test_the_recent_steps_hold_eight_episodes_unless_those_are_very_long(length, expected):
    replay, zeros = CRPN("MlpPolicy", Toy()).replay_buffer, np.zeros(length)
    fields = dict(observations=np.zeros((length + 1, 4)), actions=np.zeros((length, 2)), rewards=zeros)
    replay.add_episodes([fields | dict(terminations=zeros, truncations=zeros)] * (20_000 // length))
    assert len(replay.recent_steps(1024, 8)) == expected
