import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_crpn import CRPN
from sb3_crpn.estimators import score
from sb3_crpn.estimators.base import Estimate
from sb3_crpn.rollouts import batch as batch_module
from sb3_crpn.steps import norms
from sb3_crpn.steps.norms import FisherNorm
from tests.helpers import Toy, collect, dense, logged, steps_of

DAMPING, OUTPUT_DAMPING, _ = score.DAMPING


def fisher_norm(policy, env, n_steps, **kwargs):
    model = CRPN(policy, env, n_steps=n_steps, critic="value", seed=0, device="cpu", **kwargs)
    batch = collect(model).steps
    actor = model._find_actor(batch)
    return (
        actor,
        batch,
        FisherNorm().coordinates(
            actor, Estimate(actor.vector(), batch, None, [], 1.0, score.DAMPING, None), model._settings()
        ),
    )


def matrix_of(coordinates, actor):
    return dense(lambda v: coordinates.to_step(coordinates.to_gradient(v)), actor.vector()).inverse()


@pytest.mark.parametrize("widest", [512, 3])
def test_the_two_maps_are_transposes(widest, monkeypatch):
    monkeypatch.setattr(norms, "MAX_FACTOR_SIZE", widest)
    actor, _, norm = fisher_norm("MlpPolicy", Toy(), 64, policy_kwargs=dict(net_arch=[5]))
    assert th.allclose(dense(norm.to_step, actor.vector()), dense(norm.to_gradient, actor.vector()).T, atol=1e-5)


def test_a_linear_policys_norm_is_its_damped_fisher_matrix():
    env = Toy(spaces.Box(0, 2, (3,)), spaces.Discrete(3))
    actor, batch, norm = fisher_norm("LinearPolicy", env, 4000)
    outputs = th.eye(3) / 3 - 1 / 9
    exact = th.kron(outputs + OUTPUT_DAMPING * outputs.trace() / 3 * th.eye(3), batch.obs.T @ batch.obs / len(batch))
    inverse = dense(lambda v: norm.to_step(norm.to_gradient(v)), actor.vector())
    assert th.allclose(inverse.inverse(), exact + DAMPING * batch.obs.square().mean() * th.eye(9), atol=0.01)


def test_the_action_heads_block_is_in_the_networks_units():
    env = Toy(spaces.Box(0, 2, (3,)), spaces.Box(-30, 30, (1,)))
    actor, batch, norm = fisher_norm("LinearPolicy", env, 8000)
    exact = (1 + OUTPUT_DAMPING) / 0.5**2 * batch.obs.T @ batch.obs / len(
        batch
    ) + DAMPING * batch.obs.square().mean() * th.eye(3)
    assert th.allclose(matrix_of(norm, actor)[1:, 1:], exact, rtol=0.05)


def test_other_parameters_get_their_mean_squared_score(monkeypatch):
    monkeypatch.setattr(norms, "DIAGONAL_PROBES", 3000)
    kwargs = dict(net_arch=[1], activation_fn=lambda: th.nn.PReLU(init=-1.0), ortho_init=False, log_std_init=-4.0)
    actor, batch, norm = fisher_norm("MlpPolicy", Toy(), 50, policy_kwargs=kwargs)
    slope = actor.policy.mlp_extractor.policy_net[1].weight
    scores = [th.autograd.grad(each, slope, retain_graph=True)[0] for each in actor.log_prob(batch.obs, batch.actions)]
    place = sum(actor.sizes[: [parameter is slope for parameter in actor.parameters].index(True)])
    exact = float(th.cat(scores).square().mean())
    assert exact > 3 and float(matrix_of(norm, actor)[place, place]) == pytest.approx(exact + DAMPING, rel=0.1)


def test_the_subsample_does_not_fall_in_step_with_the_environments(monkeypatch):
    class Alternating(Toy):
        def __init__(self):
            super().__init__(spaces.Box(0, 1, (2,)), spaces.Discrete(2))
            self.observation_space.sample = lambda: np.eye(2, dtype=np.float32)[self.age % 2]

    monkeypatch.setattr(batch_module, "CHUNK_STEPS", 400)
    actor, _, norm = fisher_norm("LinearPolicy", make_vec_env(Alternating, 400), 2)
    first, second = matrix_of(norm, actor).diagonal()[:2] - DAMPING / 2
    assert 0.7 < first / second < 1.4


def test_momentum_averages_the_gradient_and_the_fisher_factors():
    model = CRPN("LinearPolicy", "CartPole-v1", n_steps=64, momentum=0.6, use_critic=False, normalize_observations=False)
    gradient = inputs = None
    for _ in range(3):
        weight = model.policy.action_net.weight.detach().cpu().double().clone()
        steps = steps_of(model.learn(1, reset_num_timesteps=False))
        obs, weights = steps.obs.cpu().double(), th.tensor((steps.weights - steps.weights.mean()) / steps.weights.std())
        scores = th.eye(2)[steps.actions.cpu()] - (obs @ weight.T).softmax(1)
        fresh = ((weights[:, None] * scores).T @ obs / 64).ravel(), obs.T @ obs / 64
        gradient, inputs = fresh if gradient is None else (0.6 * gradient + 0.4 * fresh[0], 0.6 * inputs + 0.4 * fresh[1])
    assert th.allclose(model._parts.smoothing.gradient.cpu().double(), gradient, atol=1e-6)
    assert th.allclose(model._parts.norm.factors["action_net/inputs"].cpu().double(), inputs, atol=1e-6)


def test_alpha_is_a_floor_that_rises_to_keep_the_true_divergence_under_target():
    model = CRPN(
        "MlpPolicy",
        Toy(),
        n_steps=128,
        critic="value",
        alpha=0.5,
        target_kl=0.002,
        normalize_observations=False,
        seed=0,
        device="cpu",
    )
    before = CRPN("MlpPolicy", Toy(), critic="value", seed=0, device="cpu").policy
    (log,) = logged(model, 128)
    obs = steps_of(model).obs
    kl = th.distributions.kl_divergence(*(policy.get_distribution(obs).distribution for policy in (before, model.policy)))
    assert log["train/approx_kl"] == pytest.approx(kl.sum(1).mean().item(), rel=1e-3)
    assert 0.001 < log["train/approx_kl"] < 0.002 and log["train/alpha"] > 0.5
    assert {log["train/alpha"] for log in logged(CRPN("MlpPolicy", Toy(), n_steps=32, alpha=1e4), 96)} == {1e4}
