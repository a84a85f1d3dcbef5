import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from examples.paper_figure_1 import CartPoles
from sb3_crpn import ACRPN, CRPN, REINFORCE
from sb3_crpn.policies.actor import Actor
from sb3_crpn.solvers import CubicSolution
from tests.helpers import Toy, actor_vector, logged, same, state_of


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize(("algorithm", "critic"), [(CRPN, "auto"), (ACRPN, "value")])
def test_each_critic_solves_cartpole(algorithm, critic):
    model = algorithm("MlpPolicy", make_vec_env("CartPole-v1", 8), critic=critic, seed=0).learn(24_576)
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 10, seed=1), 10)[0] >= 475


@pytest.mark.slow
@pytest.mark.learning
def test_the_published_recipe_passes_200_on_cartpole_within_100_updates():
    kwargs = CRPN.PAPER_KWARGS | dict(alpha=1e3, n_episodes=50)
    model = CRPN("LinearPolicy", VecMonitor(CartPoles(50)), seed=0, stats_window_size=50, **kwargs).learn(1)
    while (mean := np.mean([episode["r"] for episode in model.ep_info_buffer])) <= 200 and model._n_updates < 100:
        model.learn(1, reset_num_timesteps=False)
    assert mean > 200


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize("solver", ["auto", "dense", "lanczos", "newton_cg", "gradient_descent", "cauchy"])
@pytest.mark.parametrize("critic", ["value", "action_value"])
def test_every_solver_learns(solver, critic, few_states):
    settings = dict(
        n_steps=32, n_critic_updates=32 if critic == "action_value" else 10, policy_kwargs=dict(net_arch=[]), seed=0
    )
    if critic == "action_value":  # the wide noise of a bandit's first steps would still be blurring the optimum
        settings["noise"] = 0.2
    model = CRPN("MlpPolicy", make_vec_env(lambda: Toy(length=1), 4), solver=solver, critic=critic, **settings).learn(1920)
    assert abs(model.predict(np.zeros(4), deterministic=True)[0][0] - 0.5) < 0.2


def test_reinforce_steps_by_its_learning_rate_along_the_return_weighted_scores():
    model = REINFORCE("LinearPolicy", "CartPole-v1", **REINFORCE.PAPER_KWARGS | dict(normalize_advantage=False, n_episodes=3))
    buffer = model.learn(1).rollout_buffer
    direction = (buffer.returns * (buffer.actions[:, 0] - 0.5) * buffer.observations[:, 0]).sum(0) / 3
    np.testing.assert_allclose(actor_vector(model).cpu(), 0.01 * np.concatenate([-direction, direction]), atol=1e-5)


@pytest.mark.learning
@pytest.mark.parametrize("adaptive", [True, False])
def test_steps_shrink_on_pure_noise_only_with_adaptive_kl(adaptive):
    env = make_vec_env(lambda: Toy(reward=lambda env, action: env.np_random.normal()), 4)
    model = ACRPN(
        "MlpPolicy", env, n_steps=8, critic="value", n_critic_updates=1, alpha=0.1, adaptive_kl=adaptive, hessian=None, seed=0
    )
    divergence = np.mean([log["train/approx_kl"] for log in logged(model, 32 * 150)[-30:]])
    assert (divergence < model.target_kl / 2) == adaptive


def test_an_entropy_bonus_widens_the_policy(algorithm):
    model = algorithm("MlpPolicy", Toy(reward=lambda *_: 0.0), n_steps=16, ent_coef=0.1)
    before = model.policy.log_std.detach().clone()
    assert (model.learn(32).policy.log_std > before).all()


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_scale_of_rewards_does_not_matter(algorithm, scale, few_states):
    def train(factor):
        env = gym.wrappers.TransformReward(Toy(truncate=True), lambda reward: factor * reward)
        model = algorithm("MlpPolicy", env, n_steps=64, seed=0)
        start = actor_vector(model)
        return actor_vector(model.learn(256)) - start

    reference = train(1.0)
    assert (train(scale) - reference).norm() < 0.01 * reference.norm()


@pytest.mark.parametrize("paper", [False, True])
@pytest.mark.parametrize(
    ("env", "sampling"),
    [
        (dict(reward=lambda *_: 0.0), dict(n_steps=16)),
        (dict(reward=lambda *_: 1.0, length=1), dict(n_steps=16)),
        ({}, dict(n_steps=1)),
        ({}, dict(n_episodes=1)),
        (dict(length=1), dict(n_episodes=1)),
    ],
)
def test_degenerate_batches_give_finite_updates_quietly(algorithm, env, sampling, paper, few_states):
    kwargs = (algorithm.PAPER_KWARGS | dict(n_episodes=None) if paper else {}) | sampling
    model = algorithm("MlpPolicy", Toy(**env), seed=0, policy_kwargs=dict(net_arch=[4]), **kwargs)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "n_steps=1 is")
        logs = logged(model, 20)
    assert not any(log["train/update_skipped"] for log in logs)
    assert all(tensor.isfinite().all() for tensor in state_of(model))


class Broken:
    def __init__(self, fault):
        self.fault, self.broken = fault, False

    def solve(self, model, alpha):
        if self.broken and self.fault == "linalg":
            th.linalg.cholesky(-th.eye(2))
        if self.broken and self.fault == "overflow":
            return 10.0**400
        size = {"nan": np.nan, "huge": 1e30}[self.fault] if self.broken else 1e-3
        return CubicSolution(th.full(model.gradient.shape, size), 0.0, 0.0, 0, True, 0.0)


@pytest.mark.parametrize("target_kl", [None, 0.05])
@pytest.mark.parametrize("fault", ["nan", "huge", "linalg", "overflow"])
def test_a_failed_solve_is_skipped_and_is_an_error_if_it_persists(fault, target_kl):
    solver = Broken(fault)
    model = CRPN("MlpPolicy", Toy(), n_steps=16, solver=solver, target_kl=target_kl, device="cpu").learn(16)
    before, solver.broken = state_of(model), True
    assert [log["train/update_skipped"] for log in logged(model, 32)] == [1, 1]
    with pytest.raises(ValueError, match="3 updates in a row"):
        model.learn(16)
    assert same(before, state_of(model))


def test_an_overflowing_reinforce_step_is_not_applied():
    model = REINFORCE("MlpPolicy", Toy(), learning_rate=1e30, n_steps=16)
    before = state_of(model)
    with pytest.raises(ValueError, match="learning_rate"):
        model.learn(64)
    assert same(before, state_of(model))


def test_ctrl_c_during_an_update_undoes_all_of_it(algorithm, monkeypatch):
    model = algorithm("MlpPolicy", Toy(), n_steps=16).learn(16)
    before = state_of(model)

    def interrupted(*args, real=Actor.move):
        real(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Actor, "move", interrupted)
        model.learn(16, reset_num_timesteps=False)
    assert same(before, state_of(model))
    assert model.learn(16, reset_num_timesteps=False)._n_updates == 2


@pytest.mark.parametrize("sampling", [dict(n_steps=12), dict(n_episodes=2)])
def test_a_seed_fixes_the_run_and_two_calls_equal_one(algorithm, sampling, few_states):
    def make(seed):
        return algorithm(
            "MlpPolicy", make_vec_env(lambda: Toy(length=6 + 2 * ("n_steps" in sampling)), 2), seed=seed, **sampling
        )

    whole = state_of(make(1).learn(72))
    assert same(whole, state_of(make(1).learn(24).learn(48, reset_num_timesteps=False)))
    assert not same(whole, state_of(make(2).learn(72)))


@pytest.mark.parametrize(("log_interval", "steps"), [(1, [32, 64, 96]), (2, [64, 96])])
def test_tensorboard_gets_each_update_and_the_last(tmp_path, log_interval, steps):
    ACRPN("MlpPolicy", Toy(), n_steps=32, tensorboard_log=str(tmp_path)).learn(
        96, log_interval=log_interval, progress_bar=True
    )
    events = EventAccumulator(str(tmp_path / "ACRPN_1")).Reload()
    keys = ["alpha", "gradient_norm", "step_norm", "min_curvature", "hessian_trust", "approx_kl", "predicted_improvement"]
    for key in [*keys, "value_loss", "std", "solver_products", "solver_residual", "solver_converged"]:
        assert [event.step for event in events.Scalars(f"train/{key}")] == steps
    assert "rollout/ep_rew_mean" in events.Tags()["scalars"]


def test_vec_normalize_and_evaluation_callbacks_work(algorithm, tmp_path):
    env, eval_env = (VecNormalize(make_vec_env(lambda: Monitor(Toy()), 2)) for _ in range(2))
    callback = EvalCallback(eval_env, eval_freq=16, best_model_save_path=str(tmp_path), verbose=0)
    algorithm("MlpPolicy", env, n_steps=16).learn(64, callback)
    assert np.isfinite(callback.best_mean_reward) and algorithm.load(tmp_path / "best_model", env).n_steps == 16


def test_a_setting_that_is_changed_between_updates_takes_effect():
    model = CRPN("MlpPolicy", "CartPole-v1", n_steps=32).learn(32)
    model.norm, model.hessian, model.alpha = "euclidean", None, 1e4
    (log,) = logged(model, 32)
    assert log["train/alpha"] >= 1e4 and log["train/hessian_trust"] == 0
    assert model.get_parameters()["_parts"]["norm"] == dict(kind="euclidean")


def test_deterministic_algorithms_train(algorithm):
    th.use_deterministic_algorithms(True)
    try:
        assert algorithm("MlpPolicy", Toy(), n_steps=16, device="cpu").learn(32)._n_updates == 2
    finally:
        th.use_deterministic_algorithms(False)


def test_an_entropy_bonus_that_depends_on_nothing_trained_adds_nothing(algorithm):
    def train(ent_coef):
        model = algorithm("MlpPolicy", Toy(), n_steps=16, ent_coef=ent_coef, seed=0)
        model.policy.log_std.requires_grad_(False)
        return actor_vector(model.learn(32))

    assert th.equal(train(0.1), train(0.0))
