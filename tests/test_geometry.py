import pytest
import torch as th
from gymnasium import spaces

from sb3_crpn import CRPN, geometry
from sb3_crpn.geometry import DAMPING, OUTPUT_DAMPING, FisherNorm
from sb3_crpn.memory import Memory
from sb3_crpn.rollouts.batch import Batch
from tests.helpers import Toy, dense, logged


def fisher_norm(policy, env, n_steps, **kwargs):
    model = CRPN(policy, env, n_steps=n_steps, seed=0, device="cpu", **kwargs).learn(0)
    model.collect_rollouts(model.env, model._init_callback(None), model.rollout_buffer, n_steps)
    batch = Batch.from_buffer(model.rollout_buffer)
    actor = model._find_actor(batch)
    return actor, batch, FisherNorm(actor, batch, Memory(), 0.5)


@pytest.mark.parametrize("widest", [512, 3])
def test_the_two_maps_are_transposes(widest, monkeypatch):
    monkeypatch.setattr(geometry, "MAX_FACTOR_SIZE", widest)
    actor, _, norm = fisher_norm("MlpPolicy", Toy(), 64, policy_kwargs=dict(net_arch=[5]))
    assert th.allclose(dense(norm.to_step, actor.vector()), dense(norm.to_gradient, actor.vector()).T, atol=1e-5)


def test_a_linear_policys_norm_is_its_damped_fisher_matrix():
    env = Toy(spaces.Box(0, 2, (3,)), spaces.Discrete(3))
    actor, batch, norm = fisher_norm("LinearPolicy", env, 4000)
    outputs = th.eye(3) / 3 - 1 / 9
    exact = th.kron(outputs + OUTPUT_DAMPING * outputs.trace() / 3 * th.eye(3), batch.obs.T @ batch.obs / len(batch))
    inverse = dense(lambda v: norm.to_step(norm.to_gradient(v)), actor.vector())
    assert th.allclose(inverse.inverse(), exact + DAMPING * th.eye(9), atol=0.01)


def test_alpha_is_a_floor_that_rises_to_keep_the_true_divergence_under_target():
    model = CRPN(
        "MlpPolicy", Toy(), n_steps=128, alpha=0.5, target_kl=0.002, normalize_observations=False, seed=0, device="cpu"
    )
    before = CRPN("MlpPolicy", Toy(), seed=0, device="cpu").policy
    (log,) = logged(model, 128)
    obs = Batch.from_buffer(model.rollout_buffer).obs
    kl = th.distributions.kl_divergence(*(policy.get_distribution(obs).distribution for policy in (before, model.policy)))
    assert log["train/approx_kl"] == pytest.approx(kl.sum(1).mean().item(), rel=1e-3)
    assert 0.001 < log["train/approx_kl"] < 0.002 and log["train/alpha"] > 0.5
    assert {log["train/alpha"] for log in logged(CRPN("MlpPolicy", Toy(), n_steps=32, alpha=1e4), 96)} == {1e4}
