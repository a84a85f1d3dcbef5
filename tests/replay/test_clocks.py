"""An observed time, in episodes that a time limit cuts off."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_crpn import CRPN
from sb3_crpn.replay.clocks import Clocks
from tests.helpers import Toy


class Timed(Toy):
    """It pays 1 at the last of 20 steps."""

    def __init__(self):
        super().__init__(spaces.Box(-1, 1, (1,)), length=20, reward=lambda env, _: float(env.age == 20), truncate=True)

    def reset(self, **kwargs):
        return np.float32([0]), super().reset(**kwargs)[1]

    def step(self, action):
        _, *outcome = super().step(action)
        return np.float32([self.age / 20]), *outcome


@pytest.mark.learning
def test_a_last_reward_counts_once_in_each_episode():
    model = CRPN("MlpPolicy", Timed(), gamma=0.95, seed=0).learn(4096)
    value = model.action_values(np.float32([[0.5]]), np.zeros((1, 2))).item()
    assert value == pytest.approx(0.95**9 / (1 - 0.95**20), rel=0.2)


def test_only_a_clock_is_rewound_and_only_after_a_truncation():
    box = spaces.Box(-np.inf, np.inf, (4,))
    env = Toy(spaces.Dict(state=box, left=spaces.Box(0, 200, (1,), np.uint8)))
    replay, rng = CRPN("MultiInputPolicy", env).replay_buffer, np.random.default_rng(0)
    for length in (100, 100, 30):  # the last is still under way
        times, zeros = np.arange(length + 1), np.zeros(length)
        state = np.column_stack([times / 100, times % 100, rng.random(length + 1).cumsum(), 0 * times])
        observations = dict(state=state, left=np.uint8(200 - 2 * times[:, None]))
        fields = dict(actions=np.zeros((length, 2)), rewards=zeros, terminations=zeros, truncations=zeros)
        replay.add_episodes([dict(observations=observations, **fields)])
    ids = np.arange(replay.first, replay.end)
    found, expected = Clocks(replay, replay.steps()).rewound(replay.at(ids)), replay.observations(ids)
    assert expected["state"][[100, 201], 0].tolist() == [1, 1]
    expected["state"][[100, 201], 0], expected["left"][[100, 201]] = 0, 200
    np.testing.assert_equal(found, expected)
