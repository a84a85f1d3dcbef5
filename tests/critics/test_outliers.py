import numpy as np
import pytest

from sb3_crpn import CRPN
from sb3_crpn.critics.outliers import RewardCeiling
from tests.helpers import Copy, score


def test_a_rare_prize_stands_out_the_first_time_and_counts_in_full_the_second():
    rewards = np.append(np.full(999, -0.01), 500.0)
    once = RewardCeiling().after(rewards)
    assert once.clip(rewards)[-1] == pytest.approx(1.0) and once.after(rewards).clip(rewards)[-1] == 500
    assert RewardCeiling().after(np.append(np.zeros(999), 500.0)).limit == np.inf


@pytest.mark.parametrize("settings", [{}, dict(gae_lambda=0.9), dict(use_critic=False)])
@pytest.mark.parametrize(("when", "size"), [(10, 1e6), (600, -1e30)])
def test_one_outlying_reward_does_not_hold_learning_back(settings, when, size):
    class Glitch(Copy):
        count = 0

        def step(self, action):
            obs, reward, *rest = super().step(action)
            self.count += 1
            return obs, size if self.count == when else reward, *rest

    assert score(CRPN("MlpPolicy", Glitch(), n_steps=256, seed=0, **settings).learn(4096), Copy) > -0.05
