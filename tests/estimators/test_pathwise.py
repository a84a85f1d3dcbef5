import math
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy.linalg import solve_discrete_are

from sb3_crpn import CRPN
from sb3_crpn.actions import gaussian
from sb3_crpn.actions.base import Exploring
from sb3_crpn.actions.noise import NewtonNoise
from sb3_crpn.critics.base import Signal
from sb3_crpn.estimators import pathwise
from tests.helpers import Given, Toy, dense, logged, sampler_of

A, B, GAMMA = np.array([[0.9, 0.2], [0.0, 0.8]]), np.array([[0.0], [0.5]]), 0.8


class Linear(gym.Env):
    """``s' = As + Ba``, at a cost of ``|s|^2 + |a|^2``."""

    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.age = self.np_random.uniform(-1, 1, 2), 0
        return np.float32(self.state), {}

    def step(self, action):
        reward = -float(self.state @ self.state + action @ action)
        self.state, self.age = A @ self.state + B @ action, self.age + 1
        return np.float32(self.state), reward, False, self.age == 4, {}


def estimate_of(model, q=None):
    """From the model's own critic as it stands, or else from ``q(states, actions)``. The noise is to become 0.25."""
    sampler, now = sampler_of(model), model._settings()
    states, noise = (
        sampler.states(),
        SimpleNamespace(bounded=NewtonNoise().bounded, observe=lambda *_: None, target=lambda std, *_: 0 * std + 0.25),
    )
    outputs = states.outputs if q is None else Given(lambda actions: q(states.steps.obs, actions))
    signal = Signal(
        states.steps, 1.0, local=sampler.actions.local_model(outputs, states.distribution, Exploring(1, 0, 0, noise), now)
    )
    return sampler.actor, signal, pathwise.estimate(sampler.actor, signal, None, now)


def test_the_derivatives_match_a_dense_float64_reference(monkeypatch):
    def q(states, actions):
        return (states[:, :1] * actions).sin().sum(1) - (actions[:, 0] - actions[:, 1]) ** 2

    monkeypatch.setattr(gaussian, "_normal", lambda like, rng: th.arange(like.numel()).cos().view_as(like))
    settings = dict(n_steps=16, ent_coef=0.02, normalize_observations=False, seed=0, device="cpu")
    model = CRPN("MlpPolicy", Toy(action_space=spaces.Box(0, 4, (2,))), policy_kwargs=dict(net_arch=[3]), **settings)
    model.policy.action_net.weight.data *= 150  # some means are out of bounds
    actor, signal, estimate = estimate_of(model, q)
    states, theta = signal.steps.obs.double(), actor.vector().double()

    def outputs(theta):
        log_std, first, first_bias, last, last_bias = theta.split(actor.sizes)
        mean = (states @ first.view(3, 4).T + first_bias).tanh() @ last.view(2, 3).T + last_bias
        return th.stack([mean, (log_std - math.log(2)).expand_as(mean)])

    start = outputs(theta)
    jitter = 0.3 * start[1].exp() * gaussian._normal(start[0], None)

    def values(mean):
        """A mean beyond a bound is valued as if it were on it."""
        return q(states, (mean - start[0] + start[0].clamp(-1, 1) + jitter).clamp(-1, 1))

    scale = gaussian.GAIN / (start[1].exp() * th.func.grad(lambda mean: values(mean).sum())(start[0])).square().mean().sqrt()

    def cost(both):
        penalty = gaussian.GAIN / start[1].exp() / 2 * (both[0].abs() - 1).relu().square()
        of_noise = gaussian.NOISE_PULL / 2 * (both[1] - math.log(0.25)) ** 2 - 0.02 * both[1]
        return (-scale * values(both[0]) + (penalty + of_noise).sum(1)).mean()

    jacobian = th.func.jacfwd(outputs)(theta)
    hessian = th.autograd.functional.hessian(lambda step: cost(start + jacobian @ step), th.zeros_like(theta))
    assert 0.05 < (start[0].abs() > 1).double().mean() < 0.9
    assert th.allclose(estimate.gradient.double(), th.func.grad(lambda theta: cost(outputs(theta)))(theta), atol=1e-5)
    for found in (dense(estimate.hessian, estimate.gradient), sum(dense(half, estimate.gradient) for half in estimate.halves)):
        assert th.allclose(found.double(), hessian, atol=1e-4)


@pytest.mark.learning
def test_on_a_linear_quadratic_task_the_critic_finds_the_true_derivatives_and_the_policy_the_optimum():
    settings = dict(gamma=GAMMA, normalize_observations=False, seed=0, device="cpu")
    model = CRPN("LinearPolicy", Linear(), **settings).learn(8192)
    cost_to_go = solve_discrete_are(GAMMA**0.5 * A, GAMMA**0.5 * B, np.eye(2), np.eye(1))
    curvature, coupling = 2 * (1 + GAMMA * B.T @ cost_to_go @ B).item(), 2 * GAMMA * B.T @ cost_to_go @ A
    gains = 2 * model.policy.action_net.weight.detach().numpy()
    np.testing.assert_allclose(gains, -coupling / curvature, atol=0.06)

    # Away from the optimum, Newton's step on the sampled derivatives leads back to it
    model.policy.action_net.weight.data += 0.15
    _, _, estimate = estimate_of(model)
    hessian = dense(estimate.hessian, estimate.gradient)
    np.testing.assert_allclose(th.linalg.solve(hessian[1:, 1:], estimate.gradient[1:]), [0.15, 0.15], atol=0.05)


def test_the_trust_is_measured_in_every_eighth_update_and_holds_between():
    logs = logged(CRPN("MlpPolicy", Toy(), n_steps=16, shrink_hessian=True, seed=0), 16 * 24)
    trusts = np.reshape([log["train/hessian_trust"] for log in logs], (3, 8))
    assert (trusts == trusts[:, :1]).all() and len(set(trusts[:, 0])) == 3
