import itertools

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_crpn import CRPN
from sb3_crpn.actions.categorical import CategoricalActions
from sb3_crpn.critics.base import Signal
from sb3_crpn.estimators import pathwise
from sb3_crpn.exploration import Targets
from sb3_crpn.rollouts.batch import Batch
from tests.helpers import Masked, Toy, act, actor_of, bandits, contents, data_of, dense
from tests.rollouts.test_workers import InTurn

CASES = [
    (spaces.Discrete(4), [1, 0, 1, 1]),
    (spaces.MultiDiscrete([2, 3]), [1, 1, 0, 1, 1]),
    (spaces.MultiBinary(3), [0, 1, 1, 1, 1, 1]),
]


@pytest.mark.parametrize(("space", "mask"), CASES, ids=str)
def test_values_and_derivatives_are_sums_over_the_legal_actions(space, mask):
    model = CRPN("LinearPolicy", Toy(spaces.Box(1, 1, (1,)), space), device="cpu")
    actor, actions, sizes, now = actor_of(model), CategoricalActions(model.policy), Masked(space).sizes, model._settings()
    actor.move(th.randn_like(actor.vector()))
    choices = [np.flatnonzero(part) for part in np.split(mask, np.cumsum(sizes)[:-1])]
    legal, found = th.tensor(list(itertools.product(*choices))), th.randn(1, actions.n_outputs)
    values = found[0, actions.columns(legal)].mean(1).double()

    def log_probs(logits):
        offsets = th.tensor([0, *np.cumsum(sizes)[:-1]])
        return (
            legal.double() @ logits if isinstance(space, spaces.MultiBinary) else logits[legal + offsets].sum(1)
        ).log_softmax(0)

    def barrier(logits):
        regret = (values.max() - values.mean()) / len(sizes)  # of uniform play, for each choice
        return -log_probs(logits).exp() @ values / regret - 0.1 * log_probs(logits).mean()

    best = th.zeros_like(actor.vector().double(), requires_grad=True)
    search = th.optim.LBFGS([best], max_iter=200, line_search_fn="strong_wolfe", tolerance_grad=1e-9, tolerance_change=0)
    search.step(lambda: (search.zero_grad(), (loss := barrier(best)).backward(), loss)[-1])

    def cost(logits):
        return -log_probs(best.detach()).exp() @ log_probs(logits)

    def outputs(_):
        return found.expand(2, -1)

    steps = Batch(th.ones(2, 1), legal[:2].squeeze(1), np.ones(2, bool), np.zeros(2), th.tensor([mask] * 2) > 0)
    distribution = actor.distribution(steps.obs, steps.actions, steps.masks)
    signal = Signal(steps, 1.0, actions.local_model(outputs, distribution, Targets(None, 1, 0.1), None, now))
    estimate, theta = pathwise.estimate(actor, signal, None, now), actor.vector().double()
    expected = actions.state_values(outputs, distribution, legal[:2], 1.0, now.rng)[0].detach()
    np.testing.assert_allclose(expected[0], log_probs(theta).exp() @ values, atol=1e-5)
    np.testing.assert_allclose(estimate.gradient, th.func.grad(cost)(theta), atol=1e-5)
    np.testing.assert_allclose(
        dense(estimate.hessian, estimate.gradient), th.autograd.functional.hessian(cost, theta), atol=1e-5
    )


@pytest.mark.parametrize("in_workers", [False, True])
def test_the_replay_keeps_each_steps_masks(in_workers):
    def make():
        env = Masked(spaces.Discrete(4))
        env.length, env.truncate = 3, True
        return env

    env = InTurn([make], [1]) if in_workers else DummyVecEnv([make])
    rows = contents(CRPN("MlpPolicy", env, n_steps=5, act_in_workers=in_workers).learn(10).replay_buffer)
    assert [np.flatnonzero(~row).tolist() for row in rows["masks"]] == [[step % 4] for step in range(10)]


def test_a_masked_action_enters_no_target():
    env = Toy(action_space=spaces.Discrete(3), length=3, truncate=True)
    env.action_masks = lambda: [True, False, True]
    model = CRPN("MlpPolicy", env, n_steps=16, seed=0).learn(32)
    model.replay_buffer.add(np.zeros(4), np.ones(4), 2, 0.0, False, [{}])
    critic, data = model._parts.critic, data_of(model)
    model.policy.action_net.bias.data[1] = 9.0
    critic.network.head.bias.data[2] = 1e6
    examples, steps = critic._sampler(data, actor_of(model), model._settings()).examples(4096, 0.99, 0.8, np.inf)
    assert examples.returns[steps].abs().max() < 100 and examples.extras[steps].abs().max() < 100


@pytest.mark.parametrize(
    ("space", "best"),
    [(spaces.MultiDiscrete([3, 4]), [2, 1]), (spaces.MultiBinary(3), [1, 0, 1]), (spaces.Discrete(7), 5)],
    ids=str,
)
def test_each_kind_of_choice_is_learned_from_the_observation(space, best):
    env = bandits(lambda obs, action, rng: -np.sum(action != np.multiply(best, obs[0] > 0)), actions=space)
    model = CRPN("MlpPolicy", env, n_critic_updates=16, seed=0).learn(4096)
    assert act(model, np.float32([[0.7], [-0.7]])).tolist() == [best, np.multiply(best, 0).tolist()]


def test_an_action_that_is_bad_in_all_other_states_is_still_tried_in_a_much_visited_one():
    model = CRPN("MlpPolicy", Toy(spaces.Discrete(3), spaces.Discrete(2)), device="cpu")
    actions, uniform = CategoricalActions(model.policy), th.distributions.Categorical(logits=th.zeros(3, 2))
    # The second action loses 1 everywhere. State 0 has tried it, state 1 never has, and state 2 is nearly new.
    visits = np.arange(3), np.repeat([0, 0, 1, 2], [39, 1, 40, 1]), np.repeat([0, 1, 0, 0], [39, 1, 40, 1])[:, None]
    found = th.tensor([[0.0, 0, -1, 0]] * 3)
    local = actions.local_model(lambda _: found, uniform, Targets(None, 1, 0.02), visits, model._settings())
    tried, untried, new = 0.5 - local.slopes[:, 1]
    assert tried < 0.02 and new < 0.02 and 0.45 < untried < 0.5


def test_thousands_of_actions_and_states_train():
    model = CRPN("MlpPolicy", Toy(spaces.Discrete(2000), spaces.Discrete(3000)), n_steps=32, n_critic_updates=8, seed=0)
    assert model.learn(64)._n_updates == 2 and model.critic == "action_value"


@pytest.mark.parametrize(
    ("space", "limit"),
    [(spaces.Discrete(2), 0.06), (spaces.MultiBinary(1), 0.06), (spaces.Discrete(3), 0.2), (spaces.MultiBinary(2), 0.2)],
    ids=str,
)
def test_a_single_free_logit_has_a_lower_kl_limit(space, limit):
    assert CRPN("MlpPolicy", Toy(action_space=space)).target_kl == limit
