"""Smaller steps once the advantages have collapsed."""

import pytest
import torch as th

from sb3_crpn import CRPN
from sb3_crpn.steps.norms import Coordinates
from sb3_crpn.steps.pace import Pace
from tests.helpers import Toy, logged


def test_caution_follows_a_collapse_is_capped_and_fades():
    pace = Pace()
    factors = [pace.caution(spread) for spread in (0.0, 10.0, 6.0, 1.0, 1e-9)]
    assert factors == pytest.approx([1, 1, 1, 10 * 0.99**2 / 2, 30])
    assert [pace.caution(1.0) for _ in range(200)][-1] == 1


@pytest.mark.parametrize(("adaptive", "alpha"), [(True, 3e4), (False, 1e3)])
def test_alphas_floor_rises_when_rewards_stop_varying_only_with_adaptive_kl(adaptive, alpha):
    scale = [1.0]
    env = Toy(length=3, reward=lambda *_: scale[0])
    model = CRPN("MlpPolicy", env, n_steps=30, alpha=1e3, use_critic=False, adaptive_kl=adaptive, seed=0).learn(90)
    scale[0] = 1e-4
    assert logged(model, 30)[0]["train/alpha"] == alpha


@pytest.mark.parametrize("normalize", [False, True])
def test_the_floor_does_not_depend_on_normalize_observations(normalize):
    scale = [1.0]
    env = Toy(length=3, reward=lambda *_: scale[0])
    model = CRPN("MlpPolicy", env, n_steps=30, alpha=1e3, use_critic=False, normalize_observations=normalize).learn(30)
    scale[0] = 1e-4
    assert logged(model, 30)[0]["train/alpha"] == 3e4


@pytest.mark.parametrize(("signal", "recovers"), [(0.0, False), (0.17, True)])
def test_a_weak_but_lasting_signal_lifts_the_pace_off_its_floor(signal, recovers):
    """Successive gradients have a cosine of 0.03, which by itself would hold the pace down for good."""
    pace, lasting, shares = Pace(share=0.1), signal * th.randn(2000), []
    for _ in range(300):
        gradient = lasting + th.randn(2000)
        shares.append(pace.adapt(gradient, Coordinates()))
        pace.remember(-gradient, float(gradient.norm()))
    assert (sum(shares[-100:]) / 100 > 0.4) == recovers
