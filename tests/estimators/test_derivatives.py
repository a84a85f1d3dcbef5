from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_crpn import ACRPN, CRPN, REINFORCE, evaluate_stationarity, solve_cubic
from sb3_crpn.critics.base import Data, Signal
from sb3_crpn.estimators import derivatives, score
from sb3_crpn.estimators.derivatives import SampledHessian, causal_coefficients, paper_coefficients, policy_gradient
from sb3_crpn.rollouts import batch as batch_module
from tests.helpers import (
    MDPS,
    UNBIASED,
    Tabular,
    Toy,
    actor_vector,
    collect,
    dense,
    enumerated,
    exact_derivatives,
    logged,
    same,
    state_of,
    steps_of,
    tabular_model,
    true_return,
)

ESTIMATORS = {"paper": paper_coefficients, "causal": partial(causal_coefficients, trace=1.0)}
SADDLE = MDPS["saddle"]


class Spy:
    """A solver that notes the model it is given, and stands still."""

    def solve(self, model, alpha):
        self.gradient, self.hessian = model.gradient, dense(model.hessian_product, model.gradient)
        return model.solution(0 * model.gradient, alpha, True)


@pytest.mark.parametrize("name", ["random", "saddle"])
@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("baseline", [0.0, 1.7])
@pytest.mark.parametrize("chunk", [8192, 501])
def test_estimators_are_exact_over_all_trajectories(name, estimator, baseline, chunk, monkeypatch):
    monkeypatch.setattr(batch_module, "CHUNK_STEPS", chunk if name == "random" else chunk % 7 + 1)
    actor, batch = enumerated(MDPS[name], lambda state: baseline * (state - 0.6))
    gradient, hessian = exact_derivatives(MDPS[name])
    sampled = SampledHessian(actor, batch, ESTIMATORS[estimator])
    assert (policy_gradient(actor, batch) - gradient).abs().max() < 1e-10
    assert (sampled.gradient() - gradient).abs().max() < 1e-10
    assert (dense(sampled, gradient) - hessian).abs().max() < 1e-10


@pytest.mark.parametrize("name", ["random", "saddle"])
@pytest.mark.parametrize(
    "sampling", [dict(n_episodes=12_000), dict(n_episodes=None, n_steps=8_000, hessian="causal", hessian_trace=1.0)]
)
def test_real_rollouts_converge_to_the_exact_derivatives(name, sampling):
    spy = Spy()
    tabular_model(MDPS[name], **UNBIASED | sampling | dict(solver=spy)).learn(1)
    gradient, hessian = exact_derivatives(MDPS[name])
    assert (spy.gradient - gradient).abs().max() < 0.025  # about four standard errors
    assert (spy.hessian - hessian).abs().max() < 0.025


@pytest.mark.parametrize("trace", [None, 0.6])
def test_products_of_a_neural_policy_match_the_formula_written_out(trace):
    model = CRPN("MlpPolicy", Toy(length=3), n_steps=7, policy_kwargs=dict(net_arch=[2]), seed=0, device="cpu").learn(7)
    actor, batch = model._actor, steps_of(model)
    log_prob = actor.log_prob(batch.obs, batch.actions)
    scores = th.stack([actor.gradient(log_prob, unit, create_graph=True) for unit in th.eye(7)])
    weights, vector = th.tensor(batch.weights).float(), actor.vector()
    expected, z = dense(lambda unit: actor.gradient(weights @ scores, unit), vector), scores.detach()
    for t, k in np.argwhere(batch.episodes[:, None] == batch.episodes):
        share = 0.5 if trace is None or k == t else trace ** (t - k) * (k < t)
        expected += share * weights[t] * (th.outer(z[t], z[k]) + th.outer(z[k], z[t]))
    coefficients = paper_coefficients if trace is None else partial(causal_coefficients, trace=trace)
    assert th.allclose(dense(SampledHessian(actor, batch, coefficients), vector), expected, atol=1e-4 * expected.abs().max())


def test_a_product_takes_two_backward_passes_however_many_episodes(monkeypatch):
    actor, batch = enumerated(MDPS["random"])
    batch = next(batch.chunks())
    hessian, calls, grad = SampledHessian(actor, batch, paper_coefficients), [], th.autograd.grad
    vector = hessian.gradient()
    monkeypatch.setattr(th.autograd, "grad", lambda *args, **kwargs: calls.append(1) or grad(*args, **kwargs))
    hessian(vector)
    assert batch.n_episodes > 1000 and len(calls) == 2


def test_at_the_saddle_an_exact_cubic_step_gains_and_a_gradient_step_stands_still():
    actor, batch = enumerated(SADDLE)
    gradient = policy_gradient(actor, batch)
    step = solve_cubic(gradient, SampledHessian(actor, batch, paper_coefficients), 1.0).step
    assert gradient.norm() < 1e-15
    assert true_return(SADDLE, step.view(2, 2).T.tolist()) > SADDLE["value"] + 0.02


@pytest.mark.parametrize(
    ("algorithm", "kwargs", "moves"), [(CRPN, dict(alpha=1.0, solver="auto"), True), (REINFORCE, {}, False)]
)
def test_at_the_saddle_the_algorithms_own_updates_do_the_same(algorithm, kwargs, moves):
    model = tabular_model(SADDLE, algorithm, **algorithm.PAPER_KWARGS | kwargs | dict(normalize_advantage=False))
    _, batch = enumerated(SADDLE)
    rollout = replace(collect(model), steps=replace(batch, weights=batch.weights * batch.n_episodes))
    model._update(model._find_actor(batch), Data(rollout.steps, None, rollout), model._settings())
    gain = true_return(SADDLE, model.policy.action_net.weight.T.tolist()) - SADDLE["value"]
    assert gain > 0.02 if moves else not actor_vector(model).any()


@pytest.mark.parametrize("seed", range(3))
def test_default_shrinkage_keeps_the_saddles_curvature(seed):
    """Two picks, made at once, pay if they match. The uniform policy has no gradient."""
    env = Toy(spaces.Discrete(1), spaces.MultiDiscrete([2, 2]), 1, lambda _, action: float(action[0] == action[1]))
    log = logged(CRPN("LinearPolicy", env, seed=seed), 1)[0]
    assert log["train/hessian_trust"] > 0.8 and log["train/min_curvature"] < -0.1


@pytest.mark.parametrize("seed", range(3))
def test_the_value_critics_shrinkage_keeps_the_curvature_of_a_saddle_across_steps(seed):
    log = logged(tabular_model(SADDLE, seed=seed, critic="value", normalize_observations=False), 1)[0]
    assert log["train/hessian_trust"] > 0.8 and log["train/min_curvature"] < -0.1


@pytest.mark.parametrize("n_envs", [1, 4])
def test_default_shrinkage_vanishes_on_pure_noise(n_envs):
    env = make_vec_env(lambda: Toy(length=20, reward=lambda env, action: env.np_random.normal()), n_envs)
    logs = logged(CRPN("MlpPolicy", env, n_steps=256 // n_envs, critic="value", seed=0), 256 * 30)
    assert np.mean([log["train/hessian_trust"] for log in logs[10:]]) < 0.1


@pytest.mark.parametrize(("m", "b"), [(3, 7), (7, 3)])
def test_gradient_and_hessian_use_their_own_numbers_of_episodes(m, b, monkeypatch):
    sizes, real = [], derivatives.SampledHessian
    monkeypatch.setattr(derivatives, "SampledHessian", lambda *args: sizes.append(args[1].n_episodes) or real(*args))
    monkeypatch.setattr(derivatives, "policy_gradient", lambda actor, part: sizes.append(part.n_episodes) or actor.vector())
    model = tabular_model(SADDLE, **UNBIASED | dict(n_episodes=m, n_hessian_episodes=lambda _: b)).learn(1)
    assert (steps_of(model).n_episodes, sizes[0], sum(sizes[1:])) == (7, b, m)


def test_an_episode_that_is_cut_between_the_halves_counts_once():
    settings = UNBIASED | dict(n_episodes=1, hessian="causal", hessian_trace=0.0, policy_kwargs=dict(net_arch=[]))
    model = CRPN("MlpPolicy", Toy(), **settings)
    rollout, matrices = collect(model), []
    actor = model._find_actor(rollout.steps)
    for in_halves in (False, True):
        now = replace(model._settings(), shrink_hessian=in_halves)
        terms = score.estimate(actor, Signal(rollout.steps, 1.0), Data(rollout.steps, None, rollout), now).halves
        matrices.append(sum(dense(term, actor.vector()) for term in terms))
    assert len(terms) == 2 and th.allclose(*matrices, atol=1e-4)


@pytest.mark.parametrize("solver", ["auto", "gradient_descent"])
def test_acrpn_stops_at_a_second_order_stationary_point(solver):
    flat = SADDLE | dict(rewards=[[0, 0]] * 4)
    model = tabular_model(flat, ACRPN, **UNBIASED | dict(solver=solver, epsilon=1e-2)).learn(10_000)
    assert model.converged and model._n_updates == 1


def test_acrpn_stops_at_the_optimum_of_a_task_with_rewards_and_remembers_it(tmp_path):
    bandit = Toy(spaces.Box(1, 1, (1,)), spaces.Discrete(2), length=1, reward=lambda env, action: float(action))
    model = ACRPN("LinearPolicy", bandit, seed=0, **UNBIASED | dict(solver="auto", alpha=1.0, epsilon=0.2)).learn(20_000)
    assert model.converged and 1 < model._n_updates < 100
    assert model.policy.get_distribution(th.ones(1, 1, device=model.device)).distribution.probs[0, 1] > 0.9
    model.save(tmp_path / "model")
    assert ACRPN.load(tmp_path / "model").converged


def test_acrpn_does_not_stop_at_the_saddle_even_if_its_budget_hides_it():
    settings = dict(solver="auto", max_products=1, epsilon=0.05, alpha=0.3, n_episodes=3000)
    model = tabular_model(SADDLE, ACRPN, **UNBIASED | settings).learn(1)
    assert not model.converged
    assert true_return(SADDLE, model.policy.action_net.weight.T.tolist()) > 0.6


@pytest.mark.parametrize("name", ["random", "saddle"])
def test_stationarity_report_holds_the_truth_within_its_noise(name):
    model = tabular_model(MDPS[name], **UNBIASED)
    before, (gradient, hessian) = state_of(model), exact_derivatives(MDPS[name])
    report = evaluate_stationarity(model, make_vec_env(lambda: Tabular(MDPS[name]), 3, seed=0), n_episodes=4001)
    assert 0.003 < report.gradient_noise < 0.05 and 0 < report.eigenvalue_noise < 0.08
    assert abs(report.gradient_norm - gradient.norm()) < 3 * report.gradient_noise
    assert abs(report.min_eigenvalue - th.linalg.eigvalsh(hessian)[0]) < 3 * report.eigenvalue_noise
    assert same(before, state_of(model)) and model.num_timesteps == 0
