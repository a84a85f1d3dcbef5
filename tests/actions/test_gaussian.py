"""The exploration noise."""

import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_crpn import CRPN
from sb3_crpn.actions.gaussian import GaussianActions
from sb3_crpn.exploration import Targets
from tests.helpers import Toy, act, actor_of, bandits, logged


@pytest.mark.parametrize(("spread", "unit"), [(0.0, 0.25), (0.5, 0.5), (2.0, 2.0)])
def test_the_noises_cost_is_half_its_variance_times_the_curvature_over_the_values_spread(spread, unit):
    model = CRPN("LinearPolicy", Toy(), noise=0.1, seed=0, device="cpu")
    actions, normal = GaussianActions(model.policy), actor_of(model).distribution(th.zeros(500, 4), None)
    levels = spread * th.special.ndtri(th.linspace(0.001, 0.999, 500))[:, None]
    levels[:50] -= 100  # states that were left behind

    def q(actions):
        return (levels + actions[:, :1] - actions.square() @ th.tensor([[1.0], [3.0]])).expand(-1, 2)

    costs = [actions.local_model(q, normal, Targets(None, 1, 0), model._settings()).noise_cost for _ in range(20)]
    assert np.mean(costs) == pytest.approx(0.1**2 * (2 + 6) / 2 / unit, rel=0.03)


@pytest.mark.parametrize("best", [[0.0, 0.0], [0.5, 0.0]])
def test_the_short_horizon_turns_the_slope_but_neither_reverses_it_nor_moves_its_zero(best):
    model = CRPN("LinearPolicy", Toy(), seed=0, device="cpu")
    actions, normal = GaussianActions(model.policy), actor_of(model).distribution(th.zeros(500, 4), None)
    wishes = 100 * th.randn(500, 2)

    def q(actions):
        return th.stack([-(actions - th.tensor(best)).square().sum(1), (wishes * actions).sum(1)], 1)

    uphill = -actions.local_model(q, normal, Targets(None, 0, 0, lead=0.8), model._settings()).slopes[:, 0]
    assert (uphill[:, 0].sign() == np.sign(best[0])).all() and (uphill[:, 1].sign() == wishes[:, 1].sign() * any(best)).all()


def final_noise(pay, **settings):
    model = CRPN("MlpPolicy", bandits(pay), seed=0, **settings)
    return logged(model, 10_240)[-1]["train/std"]


@pytest.mark.learning
def test_the_noise_falls_where_it_is_costly_and_rises_where_it_is_free():
    assert final_noise(lambda obs, action, rng: -abs(action[0] - obs[0] / 2)) < 0.1
    assert final_noise(lambda obs, action, rng: obs[0] + 1e-3 * action[0]) > 0.4


@pytest.mark.parametrize(("log_std_init", "high"), [(-3.0, 1), (0.0, 2000)])
def test_a_given_noise_is_not_exceeded(log_std_init, high, few_states):
    env = Toy(action_space=spaces.Box(0, high, (1,)), length=1)
    model = CRPN(
        "LinearPolicy",
        env,
        n_steps=64,
        n_critic_updates=8,
        max_replay_bytes=2500,
        policy_kwargs=dict(log_std_init=log_std_init),
        seed=0,
    )
    assert max(log["train/std"] for log in logged(model, 64 * 30)) < 1.05 * math.exp(log_std_init)


def test_noise_is_a_share_of_the_half_range_or_a_schedule(algorithm):
    model = algorithm("MlpPolicy", Toy(action_space=spaces.Box(0, 20, (2,))), n_steps=16, noise="lin_0.4")
    assert model.policy.log_std.exp().tolist() == pytest.approx([4, 4])
    assert [log["train/std"] for log in logged(model, 64)] == pytest.approx([3, 2, 1, 1])
    with pytest.raises(ValueError, match=r"noise.*Gaussian.*ent_coef"):
        algorithm("MlpPolicy", "CartPole-v1", noise=0.1)


@pytest.mark.learning
def test_the_warm_up_searches_widely_although_every_action_costs():
    logs = logged(CRPN("MlpPolicy", bandits(lambda obs, action, rng: -(action[0] ** 2)), seed=0), 8192)
    assert max(log["train/std"] for log in logs) > 0.55 and logs[-1]["train/std"] < 0.35


@pytest.mark.learning
def test_high_noise_buys_no_longer_steps():
    env = bandits(lambda obs, action, rng: action[0])
    model = CRPN("LinearPolicy", env, noise=0.5, target_kl=100, alpha=0.01, n_critic_updates=8, seed=0)
    assert 0.1 < abs(act(model.learn(256), np.float32([[-1], [1]]))).max() < 0.5
