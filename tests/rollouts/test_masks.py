import itertools
import warnings

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_crpn import CRPN, evaluate_stationarity
from sb3_crpn.estimators.derivatives import SampledHessian, entropy_gradient, paper_coefficients, policy_gradient
from sb3_crpn.rollouts.batch import Batch
from sb3_crpn.steps.divergence import KLMeter
from sb3_crpn.steps.norms import _kronecker_factors
from tests.helpers import Masked, Toy, collect, dense

pytestmark = pytest.mark.usefixtures("few_states")

SPACES = [spaces.Discrete(4), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]


class Overriding(ActorCriticPolicy):
    def forward(self, obs, deterministic=False):
        return super().forward(obs, deterministic)


@pytest.mark.parametrize("space", SPACES, ids=str)
@pytest.mark.parametrize(("policy", "sampling"), [("MlpPolicy", dict(n_steps=16)), (Overriding, dict(n_episodes=3))])
def test_a_masked_action_is_never_sent(algorithm, space, policy, sampling, tmp_path):
    env, settings = make_vec_env(lambda: Masked(space), 2), dict(ent_coef=0.1, policy_kwargs=dict(net_arch=[4]))
    callback = MaskableEvalCallback(make_vec_env(lambda: Masked(space)), eval_freq=8, n_eval_episodes=1, verbose=0)
    algorithm(policy, env, **sampling, **settings).learn(32, callback).save(tmp_path / "model")
    model = algorithm.load(tmp_path / "model")
    assert np.isfinite([callback.best_mean_reward, evaluate_policy(model, env, 4, deterministic=False)[0]]).all()
    assert evaluate_stationarity(model, env, 2).gradient_norm >= 0
    with pytest.raises(AssertionError, match="illegal"):
        algorithm(policy, env, **sampling).learn(64, use_masking=False)


def test_action_masker_is_obeyed_and_one_observation_gives_one_action():
    env = ActionMasker(Toy(action_space=spaces.Discrete(3)), lambda _: [0, 0, 7])
    model = CRPN("MlpPolicy", env, n_steps=16).learn(16)
    assert (model.rollout_buffer.actions == 2).all() and not model.rollout_buffer.log_probs.any()
    assert [each.predict(np.zeros(4), action_masks=[0, 1, 0])[0].tolist() for each in (model, model.policy)] == [1, 1]


@pytest.mark.parametrize(
    ("space", "mask"), list(zip(SPACES, ([1, 0, 1, 1], [1, 1, 0, 1, 1], [0, 1, 1, 1]), strict=True)), ids=str
)
def test_the_mask_enters_every_derivative_as_enumeration_says(space, mask):
    model = CRPN("LinearPolicy", Toy(spaces.Box(1, 1, (1,)), space), n_steps=1, device="cpu")
    actor, sizes = model._find_actor(collect(model).steps), Masked(space).sizes
    actor.move(th.randn_like(actor.vector()))
    theta, step = actor.vector().double(), th.randn_like(actor.vector())
    choices = [np.flatnonzero(part) for part in np.split(mask, np.cumsum(sizes)[:-1])]
    legal = th.tensor(list(itertools.product(*choices)))
    costs = th.randn(len(legal)).double()

    def log_probs(logits):
        offsets = th.tensor([0, *np.cumsum(sizes)[:-1]])
        scores = legal.double() @ logits if isinstance(space, spaces.MultiBinary) else logits[legal + offsets].sum(1)
        return scores.log_softmax(0)

    def expected_cost(logits):
        return log_probs(logits).exp() @ costs

    def entropy(logits):
        return -log_probs(logits).exp() @ log_probs(logits)

    count, chances = len(legal), log_probs(theta).exp()
    actions = legal[:, 0] if isinstance(space, spaces.Discrete) else legal.float()
    batch = Batch(th.ones(count, 1), actions, np.ones(count, bool), (chances * costs).numpy(), th.tensor([mask] * count) > 0)
    scores, meter = th.func.jacrev(log_probs)(theta), KLMeter(actor, batch)
    for found, exact in [
        (policy_gradient(actor, batch), th.func.grad(expected_cost)(theta)),
        (dense(SampledHessian(actor, batch, paper_coefficients), step), th.autograd.functional.hessian(expected_cost, theta)),
        (entropy_gradient(actor, batch) / count, th.func.grad(entropy)(theta)),
        (_kronecker_factors(actor, batch)[1]["action_net"][1], scores.T @ scores / count),
        (meter.after(step), chances @ (log_probs(theta) - log_probs(theta + step))),
        (meter.entropy(), entropy(theta)),
    ]:
        np.testing.assert_allclose(found, exact, atol=1e-5)


def test_a_mask_with_no_legal_action_names_its_environment():
    def stuck(env):
        return [env.unwrapped.total < 3] * 2

    masks = [lambda _: [True, True], stuck]
    env = DummyVecEnv([lambda mask=mask: ActionMasker(Toy(action_space=spaces.Discrete(2)), mask) for mask in masks])
    with pytest.raises(ValueError, match="environment 1 leaves no legal action"):
        CRPN("MlpPolicy", env).learn(1)


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.Discrete(3), [0, 2]),
        (spaces.Discrete(3), [0, -np.inf, 0]),
        (spaces.Discrete(3), dict(legal=[1])),
        (spaces.MultiDiscrete([2, 3]), [[1, 1], [1, 0, 1]]),
        (spaces.MultiBinary(3), [1, 0, 1]),
        (spaces.Box(-1, 1, (2,)), [1, 1]),
    ],
    ids=str,
)
def test_masks_in_another_layout_are_left_out_with_one_warning(space, mask):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = CRPN("MlpPolicy", ActionMasker(Toy(action_space=space), lambda _: mask), n_steps=8).learn(16)
    assert model._n_updates == 2 and sum("without masks" in str(warning.message) for warning in caught) == 1
