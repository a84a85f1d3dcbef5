import weakref

import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize, minimize_scalar

from sb3_crpn import solve_cubic
from sb3_crpn.solvers import CubicModel, GradientDescentSolver, LanczosSolver

NAMES = ["auto", "dense", "lanczos", "newton_cg", "gradient_descent", "cauchy"]
KINDS = [
    "indefinite",
    "convex",
    "hard",
    "repeated hard",
    "nearly hard",
    "zero gradient",
    "zero hessian",
    "low rank",
    "all zero",
]
scales = st.integers(-6, 6).map(lambda power: 10.0**power)


def problem(kind, size, seed):
    rng = np.random.default_rng(seed)
    values, gradient = np.sort(rng.normal(size=size)), rng.normal(size=size)
    if "hard" in kind:
        lowest = slice(2 if kind == "repeated hard" else 1)
        values[lowest] = -abs(values[0]) - 0.5
        gradient[lowest] = 10.0 ** rng.integers(-14, -3) if kind == "nearly hard" else 0
    values = {"convex": abs(values), "zero hessian": 0 * values, "all zero": 0 * values}.get(kind, values)
    if kind == "low rank":
        values[1:-1] = 0
    if kind in ("zero gradient", "all zero"):
        gradient *= 0
    basis = np.linalg.qr(rng.normal(size=(size, size)))[0] if seed % 3 else np.eye(size)
    return th.tensor(basis @ gradient), th.tensor((basis * values) @ basis.T)


def value(gradient, hessian, alpha, step):
    return float(gradient @ step + step @ hessian @ step / 2 + alpha * step.norm() ** 3 / 6)


@pytest.mark.parametrize(("solver", "tolerance"), [("dense", 1e-11), ("lanczos", 1e-7)])
@pytest.mark.parametrize("kind", KINDS)
@given(size=st.integers(1, 24), seed=st.integers(0, 10**6), g_scale=scales, h_scale=scales, alpha=scales)
def test_step_meets_both_global_optimality_conditions(solver, tolerance, kind, size, seed, g_scale, h_scale, alpha):
    gradient, hessian = problem(kind, size, seed)
    gradient, hessian = gradient * g_scale, hessian * h_scale
    solution = solve_cubic(gradient, hessian.mv, alpha, solver)
    step, eigenvalues = solution.step, th.linalg.eigvalsh(hessian)
    shift, spread = alpha * step.norm() / 2, eigenvalues.abs().max()
    assert (gradient + hessian @ step + shift * step).norm() <= tolerance * (gradient.norm() + (shift + spread) * step.norm())
    assert eigenvalues[0] + shift >= -tolerance * spread
    assert solution.converged


def test_lanczos_finds_one_hidden_direction_among_many_with_few_products():
    values = th.cat([th.tensor([-1.0]), th.linspace(0.1, 2, 4999)]).double()
    gradient = 1e-3 * (values > 0).double()
    solution = solve_cubic(gradient, lambda v: values * v, 1.0, "lanczos")
    assert solution.converged and solution.n_products < 150
    assert solution.step.norm() == pytest.approx(2.0) and solution.min_curvature == pytest.approx(-1.0)


@pytest.mark.parametrize("seed", range(4))
def test_no_local_search_beats_the_dense_solution(seed):
    gradient, hessian = problem("indefinite", 5, seed)
    searches = [minimize(lambda s: value(gradient, hessian, 1.0, th.tensor(s)), np.random.randn(5)).fun for _ in range(6)]
    assert solve_cubic(gradient, hessian, 1.0).model_value == pytest.approx(min(searches), abs=1e-7)


@pytest.mark.parametrize("solver", NAMES)
@pytest.mark.parametrize("kind", ["indefinite", "zero hessian", "all zero"])
def test_report_is_true(solver, kind):
    gradient, hessian = problem(kind, 6, 1)
    calls = []
    solution = solve_cubic(gradient, lambda v: calls.append(v) or hessian @ v, 3.0, solver)
    step = solution.step
    assert solution.model_value == pytest.approx(value(gradient, hessian, 3.0, step), abs=1e-10)
    assert solution.residual == pytest.approx(float((gradient + hessian @ step + 1.5 * step.norm() * step).norm()), abs=1e-10)
    assert solution.n_products == len(calls)
    assert solution.model_value < 0 or kind == "all zero"
    assert solution.residual < 1e-3 or not solution.converged


@pytest.mark.parametrize("kind", ["convex", "zero hessian"])
def test_newton_cg_and_the_final_solver_agree_with_dense_on_convex_models(kind):
    gradient, hessian = problem(kind, 6, 2)
    best = solve_cubic(gradient, hessian, 2.0, "dense").step
    final = GradientDescentSolver(epsilon=1e-6).solve_final(CubicModel(gradient, hessian), 2.0)
    for solution in (solve_cubic(gradient, hessian, 2.0, "newton_cg"), final):
        assert solution.converged
        assert th.allclose(solution.step, best, atol=1e-5)


def test_cauchy_point_is_the_line_minimum_and_the_subsolver_takes_it_for_a_large_gradient():
    gradient, hessian = problem("indefinite", 6, 1)
    line = minimize_scalar(lambda t: value(gradient, hessian, 100.0, -t * gradient), bounds=(0, 5), options=dict(xatol=1e-10))
    for solver in ("cauchy", "gradient_descent"):
        assert th.allclose(solve_cubic(gradient, hessian, 100.0, solver).step, -line.x * gradient, atol=1e-7)


def test_subsolver_perturbation_leaves_a_saddle():
    hessian = th.diag(th.tensor([-1.0, 1.0])).double()
    solution = solve_cubic(th.zeros(2).double(), hessian, 1.0, GradientDescentSolver(max_iterations=1000))
    assert solution.model_value == pytest.approx(-2 / 3, abs=1e-3)


def test_lanczos_keeps_its_budget_and_reuses_its_basis():
    gradient, hessian = problem("indefinite", 40, 1)
    model, solver = CubicModel(gradient, hessian), LanczosSolver(max_products=4)
    first, second = solver.solve(model, 1.0), solver.solve(model, 10.0)
    assert first.n_products == second.n_products == 4 and not first.converged
    assert second.step.norm() < first.step.norm()
    assert first.model_value <= solve_cubic(gradient, hessian, 1.0, "cauchy").model_value


def test_float32_stays_float32_and_only_the_symmetric_part_counts():
    gradient, hessian = th.randn(5), th.randn(5, 5)
    step = solve_cubic(gradient, hessian, 1.0).step
    assert step.dtype == th.float32
    assert th.allclose(step, solve_cubic(gradient, ((hessian + hessian.T) / 2).mv, 1.0, "lanczos").step, atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((th.ones(2), th.eye(2), 0.0), "alpha"),
        ((th.ones(2), th.eye(2), float("nan")), "alpha"),
        ((th.ones(2), th.eye(3), 1.0), "shape"),
        ((th.ones(2, 1), th.eye(2), 1.0), "vector"),
        ((th.ones(2) / 0, th.eye(2), 1.0), "gradient is not finite"),
        ((th.ones(2), lambda v: v / 0, 1.0), "product is not finite"),
        ((th.ones(2), th.eye(2), 1.0, "lancos"), "lanczos"),
        ((th.ones(5000), lambda v: v, 1.0, "dense"), "4096.*lanczos"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        solve_cubic(*arguments)


def test_a_models_krylov_bases_go_with_it_and_wait_for_no_garbage_collection():
    model = CubicModel(th.ones(5), lambda v: th.arange(5) * v)
    LanczosSolver().solve(model, 1.0)
    bases = [weakref.ref(each) for each in model.cache["krylov"]]
    del model
    assert [each() for each in bases] == [None, None]
