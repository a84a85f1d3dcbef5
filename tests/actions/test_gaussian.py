"""The exploration noise."""

import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_crpn import CRPN
from sb3_crpn.actions.base import Exploring
from sb3_crpn.actions.gaussian import GaussianActions, turned_towards
from sb3_crpn.actions.noise import MAX_NOISE, NewtonNoise
from tests.helpers import Given, Toy, act, actor_of, bandits, logged


def noise_target(q, error=0.0, **settings):
    """For a policy whose mean is 0 and whose noise is 0.1, under a critic ``q``."""
    model = CRPN("LinearPolicy", Toy(), noise=0.1, seed=0, device="cpu", **settings)
    actions, normal = GaussianActions(model.policy), actor_of(model).distribution(th.zeros(20_000, 4), None)
    exploring = Exploring(1, error, 0.0, NewtonNoise())
    actions.local_model(Given(q), normal, exploring, model._settings())
    return exploring.noise.target(th.full((2,), 0.1), 0.0, model.hessian is not None).tolist()


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_each_actions_noise_is_a_share_of_its_distance_from_the_best(unit, monkeypatch):
    monkeypatch.setattr("sb3_crpn.actions.noise.MIN_ERROR", 0.0)  # a critic that is exact

    def q(actions):
        return -unit * (actions - th.tensor([0.5, -0.2])).square() @ th.tensor([1.0, 30.0])

    assert noise_target(q) == pytest.approx([0.3 * 0.5, 0.3 * 0.2], rel=0.04)


def test_at_the_best_action_the_noise_still_shows_through_the_critics_error():
    found = noise_target(lambda actions: -actions.square() @ th.tensor([1.0, 4.0]), error=0.4)
    assert found == pytest.approx([(0.15 * 0.4 / 2) ** 0.5, (0.15 * 0.4 / 8) ** 0.5], rel=0.04)


def test_without_the_hessian_the_noise_knows_nothing_of_the_curvature():
    flat, sharp = (noise_target(lambda a, k=k: a.sum(1) - k * a.square().sum(1), hessian=None) for k in (0.1, 100))
    assert flat == sharp


@pytest.mark.parametrize(("n_amounts", "share"), [(2, 0.3), (6, 0.3), (12, 0.65), (30, 1.0)])
def test_with_more_actions_values_are_averaged_over_more_of_the_noise(n_amounts, share):
    model = CRPN("LinearPolicy", Toy(action_space=spaces.Box(-1, 1, (n_amounts,))), noise=0.1, device="cpu")
    normal = actor_of(model).distribution(th.zeros(5000, 4), None)
    assert GaussianActions(model.policy).near(normal, np.random.default_rng(0)).std().item() == pytest.approx(
        0.1 * share, rel=0.03
    )


def final_noise(pay, steps, **settings):
    model = CRPN("MlpPolicy", bandits(pay), seed=0, **settings)
    return logged(model, steps)[-1]["train/std"]


@pytest.mark.slow
@pytest.mark.learning
def test_the_noise_falls_where_it_is_costly_and_rises_where_it_is_free():
    assert final_noise(lambda obs, action, rng: -abs(action[0] - obs[0] / 2), 16_384) < 0.1
    assert final_noise(lambda obs, action, rng: obs[0] + 1e-3 * action[0], 7168) > 0.8 * MAX_NOISE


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
def test_the_noise_starts_wide_where_a_step_leaves_no_trace_although_every_action_costs():
    logs = logged(CRPN("MlpPolicy", bandits(lambda obs, action, rng: -(action[0] ** 2)), seed=0), 6144)
    assert logs[0]["train/std"] > 0.55 and logs[-1]["train/std"] < 0.35


@pytest.mark.parametrize("size", [1e-8, 1, 1e6])
@pytest.mark.parametrize("n_amounts", [1, 5])
def test_a_slope_that_is_turned_still_descends_at_every_state_and_keeps_its_size(n_amounts, size):
    slopes, guide = th.randn(2, 500, n_amounts, generator=th.Generator().manual_seed(0))
    turned = turned_towards(size * slopes, guide, 2.0) / size
    assert ((turned * slopes).sum(1) > 0).all() and turned.norm().item() == pytest.approx(slopes.norm().item(), rel=1e-4)
    assert (turned * guide).sum() > 0.5 * turned.norm() * guide.norm()
    th.testing.assert_close(turned_towards(slopes, -slopes, 2.0), slopes)
    th.testing.assert_close(turned_towards(slopes, 0 * guide, 2.0), slopes)
    assert not turned_towards(0 * slopes, guide, 2.0).any()


def test_a_wide_start_leaves_a_frozen_noise_alone_and_the_mean_still_learns():
    model = CRPN("MlpPolicy", bandits(), seed=0)
    before = model.policy.log_std.requires_grad_(False).clone()
    assert act(model.learn(1536), np.float32([[1]])) > 0.05 and th.equal(model.policy.log_std, before)
