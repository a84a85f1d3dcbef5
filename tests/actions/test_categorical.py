import itertools
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation, TransformObservation
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks import everyday
from benchmarks.coordination import Budget
from sb3_crpn import CRPN
from sb3_crpn.actions import categorical
from sb3_crpn.actions.base import TEMPERATURE, Exploring
from sb3_crpn.actions.categorical import CategoricalActions
from sb3_crpn.critics.base import Signal
from sb3_crpn.estimators import pathwise
from sb3_crpn.rollouts.batch import Batch
from tests.helpers import Masked, Toy, act, actor_of, actor_vector, bandits, contents, dense, sampler_of, score
from tests.rollouts.test_workers import InTurn

CASES = [
    (spaces.Discrete(4), [1, 0, 1, 1]),
    (spaces.MultiDiscrete([2, 3]), [1, 1, 0, 1, 1]),
    (spaces.MultiBinary(3), [0, 1, 1, 1, 1, 1]),
]


class Table:
    """A critic whose value of each action is given, the same at all states."""

    def __init__(self, actions, values):
        self.actions, self.values = actions, values

    def __call__(self, inputs):
        if not self.actions.joint:
            return th.nn.functional.pad(2 * self.values, (1, 0)).expand(len(inputs), -1)
        picks = inputs.nonzero()[:, 1].view(len(inputs), -1) - self.actions.choices.starts
        return self.values[picks.unbind(1)][:, None].expand(-1, self.actions.n_outputs)

    def expanded(self, outputs):
        return outputs

    def with_each_swapped(self, chosen, owners):
        starts, logits = self.actions.choices.starts, th.arange(len(owners))
        swapped = chosen[:, None].repeat(1, len(owners), 1)
        swapped[:, logits, owners] = logits
        return self.values[(swapped - starts).unbind(2)]


def setting(space, mask, values, count):
    """The estimate and the states' values at random logits, those, and the legal actions' values and log-probabilities."""
    model = CRPN("LinearPolicy", Toy(spaces.Box(1, 1, (1,)), space), device="cpu", seed=0)
    actor, actions, sizes, now = actor_of(model), CategoricalActions(model.policy), Masked(space).sizes, model._settings()
    actor.move(th.randn_like(actor.vector()) / 2)
    legal = th.tensor(list(itertools.product(*map(np.flatnonzero, np.split(mask, np.cumsum(sizes)[:-1])))))

    def log_probs(logits):
        bits = isinstance(space, spaces.MultiBinary)
        return (legal.double() @ logits if bits else logits[legal + actions.choices.starts].sum(1)).log_softmax(0)

    played, masks, critic = legal[:1].expand(count, -1), th.tensor([mask] * count) > 0, Table(actions, values)
    steps = Batch(th.ones(count, 1), played.squeeze(1), np.ones(count, bool), np.zeros(count), masks)
    distribution = actor.distribution(steps.obs, steps.actions, steps.masks)
    signal = Signal(steps, 1.0, local=actions.local_model(critic, distribution, Exploring(1, 0, 0, None), now))
    state_values = actions.state_values(critic, distribution, now.rng)["value"].detach()
    return (
        pathwise.estimate(actor, signal, None, now),
        state_values,
        actor.vector().double(),
        values[legal.unbind(1)].double(),
        log_probs,
    )


@pytest.mark.parametrize(("space", "mask"), CASES, ids=str)
def test_where_choices_add_up_the_derivatives_are_sums_over_the_legal_actions(space, mask):
    sizes = Masked(space).sizes
    table = th.tensor(sum(np.ix_(*(np.random.normal(size=size) for size in sizes)))).float()
    estimate, _, theta, values, log_probs = setting(space, mask, table, 2)

    def barrier(logits):
        regret = (values.max() - values.mean()) / len(sizes)  # of uniform play, for each choice
        return (
            -log_probs(logits).exp() @ values / regret
            - categorical.FIRST_REGRET * np.mean(sizes) / len(sizes) * log_probs(logits).mean()
        )

    best = th.zeros_like(theta, requires_grad=True)
    search = th.optim.LBFGS([best], max_iter=200, line_search_fn="strong_wolfe", tolerance_grad=1e-9, tolerance_change=0)
    search.step(lambda: (search.zero_grad(), (loss := barrier(best)).backward(), loss)[-1])

    def cost(logits):
        return -log_probs(best.detach()).exp() @ log_probs(logits)

    np.testing.assert_allclose(estimate.gradient, th.func.grad(cost)(theta), atol=1e-5)
    np.testing.assert_allclose(
        dense(estimate.hessian, estimate.gradient), th.autograd.functional.hessian(cost, theta), atol=1e-5
    )


@pytest.mark.parametrize(("space", "mask"), CASES, ids=str)
def test_a_states_value_is_the_sum_over_the_legal_actions_of_the_sharpened_policy(space, mask):
    _, found, theta, values, log_probs = setting(space, mask, th.randn(*Masked(space).sizes), 8000)
    expected = log_probs(theta / TEMPERATURE).exp() @ values
    assert float(found.mean()) == pytest.approx(float(expected), abs=1e-5 + 4 * float(found.std()) / 8000**0.5)


@pytest.mark.parametrize(("space", "mask"), [*CASES[1:], (spaces.MultiDiscrete([3, 2, 3]), [1] * 8)], ids=str)
def test_the_hessian_between_choices_is_that_of_the_enumerated_value(space, mask):
    sizes = Masked(space).sizes
    estimate, _, theta, values, log_probs = setting(space, mask, th.randn(*sizes), 20_000)
    owners = th.arange(len(sizes)).repeat_interleave(th.tensor(sizes) if len(theta) > len(sizes) else 1)
    between = owners[:, None] != owners
    found = dense(estimate.hessian, estimate.gradient).double()
    exact = th.autograd.functional.hessian(lambda logits: -log_probs(logits).exp() @ values, theta)[between]
    scale = found[between] @ exact / (exact @ exact)  # the cost's unit
    assert (
        scale > 0 and (found[between] / scale - exact).norm() < 0.05 * exact.norm() and th.allclose(found, found.T, atol=1e-6)
    )


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([4, 2, 3]), spaces.MultiBinary(3)], ids=str)
def test_swapping_each_value_in_gives_what_the_network_gives_for_that_action(space):
    model = CRPN("MlpPolicy", Toy(action_space=space), n_steps=64, seed=0).learn(64)
    obs = np.random.uniform(-1, 1, (300, 4))
    likeliest, found, logit = act(model, obs), model.action_values(obs), 0
    for choice, size in enumerate(Masked(space).sizes):
        for value in range(size):
            actions = np.where(np.arange(3) == choice, value, likeliest)
            np.testing.assert_allclose(found[:, logit], model.action_values(obs, actions), atol=1e-4)
            logit += 1
    assert found.shape == (300, logit) and np.ptp(found) > 0.1


@pytest.mark.slow
@pytest.mark.learning
def test_the_defaults_learn_choices_that_share_a_budget():
    assert score(CRPN("MlpPolicy", make_vec_env(Budget, 8), seed=0).learn(6144), Budget, 200) > 0.9


@pytest.mark.slow
@pytest.mark.learning
def test_the_defaults_learn_a_rare_costly_action_that_pays_back_slowly():
    model = CRPN("MlpPolicy", make_vec_env(everyday.Maintain, 4), seed=0).learn(20_480)
    assert everyday.score(everyday.Maintain, model) > 0.85 * everyday.score(everyday.Maintain)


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
    sampler = sampler_of(model)
    model.policy.action_net.bias.data[1] = 9.0
    sampler.network.heads.value.bias.data[2] = 1e6
    segments = sampler.segments(4096)
    found = sampler.returns(segments, sampler.look_at(segments), 0.99, 0.8)
    for values in (found.returns, found.state_values):
        assert np.abs(values[segments.is_step] - float(sampler.network.values.mean)).max() < 100


@pytest.mark.learning
@pytest.mark.parametrize(
    ("space", "best"),
    [(spaces.MultiDiscrete([3, 4]), [2, 1]), (spaces.MultiBinary(3), [1, 0, 1]), (spaces.Discrete(7), 5)],
    ids=str,
)
def test_each_kind_of_choice_is_learned_from_the_observation(space, best):
    env = bandits(lambda obs, action, rng: -np.sum(action != np.multiply(best, obs[0] > 0)), actions=space)
    model = CRPN("MlpPolicy", env, seed=0).learn(2560)
    assert act(model, np.float32([[0.7], [-0.7]])).tolist() == [best, np.multiply(best, 0).tolist()]


def test_a_state_as_a_number_as_one_hot_or_in_a_dict_gives_the_same_update():
    def after_updates(policy, wrap):
        model = CRPN(policy, wrap(Toy(spaces.Discrete(6), spaces.Discrete(3))), n_steps=64, seed=0)
        return actor_vector(model.learn(64))

    as_dict = partial(TransformObservation, func=lambda obs: dict(a=obs), observation_space=spaces.Dict(a=spaces.Discrete(6)))
    plain = after_updates("MlpPolicy", lambda env: env)
    for policy, wrap in [("MlpPolicy", FlattenObservation), ("MultiInputPolicy", as_dict)]:
        th.testing.assert_close(after_updates(policy, wrap), plain, atol=1e-3, rtol=0)


def test_thousands_of_actions_and_states_train():
    model = CRPN("MlpPolicy", Toy(spaces.Discrete(2000), spaces.Discrete(3000)), n_steps=32, n_critic_updates=8, seed=0)
    assert model.learn(64)._n_updates == 2 and model.critic == "action_value"
