import math
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy.linalg import solve_discrete_are

from sb3_crpn import CRPN
from sb3_crpn.estimators import pathwise
from sb3_crpn.estimators.pathwise import PathwiseEstimator
from tests.helpers import Toy, collect, dense, logged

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


def estimate_of(model, change_signal=lambda signal: signal):
    rollout, now = collect(model), model._settings()
    actor = model._find_actor(rollout.steps)
    signal = change_signal(model._parts.critic.assess(rollout, actor, now))
    return actor, signal, PathwiseEstimator().estimate(actor, signal, rollout, now)


def test_the_derivatives_match_a_dense_float64_reference():
    def q(states, actions):
        return (states[:, :1] * actions).sin().sum(1) - (actions[:, 0] - actions[:, 1]) ** 2

    settings = dict(n_steps=16, ent_coef=0.02, normalize_observations=False, seed=0, device="cpu")
    model = CRPN("MlpPolicy", Toy(action_space=spaces.Box(0, 4, (2,))), policy_kwargs=dict(net_arch=[3]), **settings)
    model.policy.action_net.weight.data *= 150  # some means are out of bounds
    actor, signal, estimate = estimate_of(
        model, lambda signal: replace(signal, values_at=lambda part: lambda actions: q(signal.steps.obs[part], actions))
    )
    states, theta = signal.steps.obs.double(), actor.vector().double()

    def outputs(theta):
        log_std, first, first_bias, last, last_bias = theta.split(actor.sizes)
        mean = (states @ first.view(3, 4).T + first_bias).tanh() @ last.view(2, 3).T + last_bias
        return th.stack([mean, (log_std - math.log(2)).expand_as(mean)])

    start = outputs(theta)
    noise = ((signal.steps.actions.double() - 2) / 2 - start[0]) / start[1].exp()

    def values(both):
        return q(states, (both[0] + both[1].exp() * noise).clamp(-1, 1))

    slopes = th.func.grad(lambda both: values(both).sum())(start)
    scale = pathwise.GAIN / slopes[0].square().sum(1).mean().sqrt()
    wish = -scale * slopes[1].mean(0)
    temperature = wish + 0.02 - pathwise.ENTROPY_PULL * (start[1, 0] - math.log(0.18))

    def cost(both):
        squares = (both[0].abs() - 1).relu().square() + pathwise.PRIOR * both[0].square()
        penalty = pathwise.OUT_OF_BOUNDS / math.sqrt(2) / 2 * squares.sum(1)
        return (-scale * values(both) + penalty - both[1] @ temperature).mean()

    jacobian = th.func.jacfwd(outputs)(theta)
    hessian = th.autograd.functional.hessian(lambda step: cost(start + jacobian @ step), th.zeros_like(theta))
    assert 0.05 < (start[0].abs() > 1).double().mean() < 0.9
    assert th.allclose(estimate.gradient.double(), th.func.grad(lambda theta: cost(outputs(theta)))(theta), atol=1e-5)
    assert th.allclose(sum(dense(half, estimate.gradient) for half in estimate.hessians).double(), hessian, atol=1e-4)


def test_on_a_linear_quadratic_task_the_critic_finds_the_true_derivatives_and_the_policy_the_optimum():
    settings = dict(gamma=GAMMA, normalize_observations=False, seed=0, device="cpu")
    model = CRPN("LinearPolicy", Linear(), **settings).learn(8192)
    cost_to_go = solve_discrete_are(GAMMA**0.5 * A, GAMMA**0.5 * B, np.eye(2), np.eye(1))
    curvature, coupling = 2 * (1 + GAMMA * B.T @ cost_to_go @ B).item(), 2 * GAMMA * B.T @ cost_to_go @ A
    gains = 2 * model.policy.action_net.weight.detach().numpy()
    np.testing.assert_allclose(gains, -coupling / curvature, atol=0.06)

    # Away from the optimum, Newton's step on the sampled derivatives leads back to it
    model.policy.action_net.weight.data += 0.15
    model.lr_schedule = lambda _: 1e-12
    _, _, estimate = estimate_of(model)
    hessian = sum(dense(half, estimate.gradient) for half in estimate.hessians)
    np.testing.assert_allclose(th.linalg.solve(hessian[1:, 1:], estimate.gradient[1:]), [0.15, 0.15], atol=0.05)


@pytest.mark.parametrize(("log_std_init", "final"), [(None, 0.18), (-3.0, math.exp(-3))])
def test_the_noise_settles_at_the_entropy_target(log_std_init, final, monkeypatch):
    monkeypatch.setattr(pathwise, "ENTROPY_PULL", 0.5)
    monkeypatch.setattr("sb3_crpn.critics.action_value.WARM_UP_STEPS", 1)
    policy_kwargs = {} if log_std_init is None else dict(log_std_init=log_std_init)
    model = CRPN("LinearPolicy", Toy(length=1), n_steps=16, hessian=None, policy_kwargs=policy_kwargs, seed=0)
    assert logged(model, 16 * 40)[-1]["train/std"] == pytest.approx(final, rel=0.1)


def test_the_noise_of_many_actions_eases_with_experience_also_after_loading(monkeypatch, tmp_path):
    monkeypatch.setattr(pathwise, "ENTROPY_PULL", 0.5)
    monkeypatch.setattr(pathwise, "BOLD_STEPS", 128)
    monkeypatch.setattr("sb3_crpn.critics.action_value.WARM_UP_STEPS", 1)
    env = Toy(action_space=spaces.Box(-1, 1, (15,)), length=1)
    model = CRPN("LinearPolicy", env, n_steps=16, hessian=None, averaging=0, seed=0)
    noise = [log["train/std"] for log in logged(model, 16 * 30)]
    assert noise[7] == pytest.approx(0.3, rel=0.05) and noise[-1] == pytest.approx(0.18, rel=0.1)
    model.save(tmp_path / "model")
    assert logged(CRPN.load(tmp_path / "model", env), 16 * 7)[-1]["train/std"] == pytest.approx(0.18, rel=0.1)
