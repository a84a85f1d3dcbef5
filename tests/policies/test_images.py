import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_crpn import CRPN, solve_cubic
from sb3_crpn.solvers.cauchy import FlatSolver
from sb3_crpn.steps.norms import _kronecker_factors
from tests.helpers import Toy, collect, logged

FRAMES = spaces.Box(0, 255, (2, 5, 5), np.uint8)


class Convolution(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 12)
        self.layer = th.nn.Conv2d(2, 3, kernel_size=3, stride=2)

    def forward(self, frames):
        return self.layer(frames / 255).flatten(1)


def small_model(**settings):
    policy_kwargs = dict(features_extractor_class=Convolution, normalize_images=False, net_arch=[])
    return CRPN("MlpPolicy", Toy(FRAMES, spaces.Discrete(3)), policy_kwargs=policy_kwargs, seed=0, device="cpu", **settings)


def test_a_convolutions_factors_are_those_of_its_patches():
    model = small_model(n_steps=10)
    steps = collect(model).steps
    _, outputs, inputs = _kronecker_factors(model._find_actor(steps), steps)[1]["features_extractor.layer"]
    corners = [(row, column) for row in (0, 2) for column in (0, 2)]
    patches = th.cat([steps.obs[:, :, row : row + 3, column : column + 3].flatten(1) / 255 for row, column in corners])
    patches = th.column_stack([patches, th.ones(40)])
    errors = th.eye(3)[steps.actions] - model.policy.get_distribution(steps.obs).distribution.probs
    scores = (errors @ model.policy.action_net.weight).view(10, 3, 4)
    assert th.allclose(inputs, patches.T @ patches / 40, atol=1e-6)
    assert th.allclose(outputs, th.einsum("nap,nbp->ab", scores, scores) / 10, rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("shrink", [True, False])
def test_no_products_are_bought_on_large_images_while_the_hessian_is_not_trusted(shrink, monkeypatch):
    monkeypatch.setattr("sb3_crpn.policies.shapes.MIN_FRAME", 5)
    logs = logged(small_model(n_steps=16, shrink_hessian=shrink), 16 * 5)
    assert [log["train/min_curvature"] == 0 for log in logs] == [shrink] * 5
    assert max(log["train/solver_products"] for log in logs) == (0 if shrink else 3)


def test_the_step_without_a_hessian_is_the_dense_solvers():
    gradient = th.randn(5)
    flat, dense = (solve_cubic(gradient, th.zeros(5, 5), 2.0, solver) for solver in (FlatSolver(), "dense"))
    assert th.allclose(flat.step, dense.step) and flat.model_value == pytest.approx(dense.model_value)


def test_a_rollout_past_the_limit_is_refused_with_the_ways_out(algorithm):
    env = make_vec_env(lambda: Toy(spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(2)), 2)
    with pytest.raises(ValueError, match=r"n_steps or the number of environments.*larger max_rollout_bytes"):
        algorithm("CnnPolicy", env, n_steps=10**8)
    with pytest.raises(ValueError, match=r"max_rollout_bytes=1,000\b.*n_episodes"):
        algorithm("MlpPolicy", Toy(), n_episodes=100, max_rollout_bytes=1000).learn(1)
