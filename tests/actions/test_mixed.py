"""Dict and Tuple actions."""

import itertools

import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize
from torch.utils._pytree import tree_leaves

from sb3_crpn import ACRPN, CRPN, export_onnx
from sb3_crpn.actions.base import Exploring
from sb3_crpn.actions.mixed import MixedActions
from sb3_crpn.actions.noise import NewtonNoise
from sb3_crpn.critics.base import Signal
from sb3_crpn.estimators import pathwise
from sb3_crpn.policies import MlpPolicy
from sb3_crpn.rollouts.batch import Batch
from tests.helpers import Toy, act, actor_of, bandits, dense
from tests.rollouts.test_workers import InTurn

ORDER = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 100, (1,))])
NESTED = spaces.Dict(
    [
        ("switches", spaces.MultiBinary(2)),
        ("arm", spaces.Tuple([spaces.Box(-1, 1, (2, 2), np.float64), spaces.MultiDiscrete([2, 3])])),
        ("count", spaces.Box(0, 9, (), np.int64)),
    ]
)
ONLY_AMOUNTS = spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Box(-5, 5, (1,)))
ONLY_CHOICES = spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2)])
SPACES = pytest.mark.parametrize(
    "space", [ORDER, NESTED, ONLY_AMOUNTS, ONLY_CHOICES], ids=["order", "nested", "amounts", "choices"]
)


class Strict(Toy):
    """It takes only actions of its own space. If ``masked``, it forbids each value of the first choice in turn."""

    def __init__(self, space=ORDER, masked=False):
        super().__init__(action_space=space, truncate=True)
        if masked:
            self.action_masks = lambda: np.arange(3) != self.total % 3

    def step(self, action):
        assert self.action_space.contains(action) and type(action) is type(self.action_space.sample())
        assert not hasattr(self, "action_masks") or self.action_masks()[action[0]]
        self.age, self.total = self.age + 1, self.total + 1
        return self.observation_space.sample(), float(np.sum(tree_leaves(action)[0])), False, self.age == 8, {}


def equal(first, second):
    return all(np.allclose(*pair, atol=1e-4) for pair in zip(tree_leaves(first), tree_leaves(second), strict=True))


@SPACES
@pytest.mark.parametrize("settings", [{}, dict(critic="value"), dict(memory=True)], ids=str)
def test_it_trains_predicts_and_is_saved_in_the_users_structure(space, settings, tmp_path, few_states):
    model = CRPN("MlpPolicy", make_vec_env(lambda: Strict(space), 2), n_steps=8, seed=0, **settings).learn(32)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    loaded, obs = CRPN.load(tmp_path / "model", Strict(space)), np.random.uniform(-1, 1, (3, 4))
    several = act(model, obs)
    assert loaded.action_space == space and len(several) == 3 and all(map(space.contains, several))
    assert equal(act(loaded, obs[1]), several[1]) and equal(act(MlpPolicy.load(tmp_path / "policy"), obs[1]), several[1])
    assert loaded.learn(8)._n_updates == 3


@SPACES
def test_the_replay_and_the_action_values_take_and_give_the_structure(space, few_states, tmp_path):
    model = CRPN("MlpPolicy", Strict(space), n_steps=16, seed=0).learn(32)
    actions, obs = [space.sample() for _ in range(5)], np.zeros(4)
    each = [model.action_values(obs, action) for action in actions]
    np.testing.assert_allclose(model.action_values(obs, actions), each, atol=1e-4)
    assert np.ptp(each) > 0
    model.replay_buffer.reset()
    model.replay_buffer.add(obs, obs, actions[0], 1.0, True, [{}])
    model.save_replay_buffer(tmp_path / "replay")
    model.load_replay_buffer(tmp_path / "replay")
    assert equal([leaf.cpu().numpy()[0] for leaf in tree_leaves(model.replay_buffer.sample(1).actions)], actions[0])


def test_each_value_of_a_choice_is_valued_at_the_policys_amount(few_states):
    model, obs = CRPN("MlpPolicy", Strict(), n_steps=32, seed=0).learn(64), np.ones(4)
    expected = model.action_values(obs, [(value, act(model, obs)[1]) for value in range(3)])
    np.testing.assert_allclose(model.action_values(obs), expected, atol=1e-4)


@pytest.mark.parametrize("how", ["normalized", "subprocesses", "workers"])
def test_masks_hold_in_training_and_evaluation(how, few_states):
    def make():
        return Strict(masked=True)

    envs = dict(
        normalized=lambda: VecNormalize(make_vec_env(make, 2)),
        subprocesses=lambda: SubprocVecEnv([make] * 2, "fork"),
        workers=lambda: InTurn([make] * 2, [1, 1]),
    )
    model = ACRPN("MlpPolicy", env := envs[how](), n_steps=12, act_in_workers=how == "workers", seed=0)
    evaluation = EvalCallback(
        envs["normalized"]() if how == "normalized" else make_vec_env(make), None, None, 2, 12, verbose=0
    )
    assert model.learn(48, evaluation)._n_updates == 2 and np.isfinite(evaluation.last_mean_reward)
    assert np.isfinite(evaluate_policy(model, make_vec_env(make, 2), 2)[0])
    env.close()


@pytest.mark.parametrize(("space", "names"), [(ORDER, ["0", "1"]), (NESTED, ["switches", "arm_0", "arm_1", "count"])])
def test_the_export_has_an_output_for_each_part(space, names, tmp_path):
    model, obs = CRPN("MlpPolicy", Strict(space), seed=0), np.random.uniform(-1, 1, (6, 4)).astype(np.float32)
    model.policy.action_net.weight.data.normal_(0, 0.3)
    export_onnx(model, tmp_path / "policy.onnx")
    found = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(
        [f"action_{name}" for name in names], dict(observation=obs)
    )
    assert all(equal([part[row] for part in found], action) for row, action in enumerate(act(model, obs)))


def test_what_cannot_be_done_is_named():
    with pytest.raises(ValueError, match=r"ActorCriticPolicy cannot give both.*sb3_crpn.policies.MlpPolicy"):
        CRPN(ActorCriticPolicy, Strict())
    with pytest.raises(ValueError, match="Text space"):
        CRPN("MlpPolicy", Strict(spaces.Tuple([spaces.Text(3)])))
    with pytest.raises(ValueError, match=r"action 'a' space has start=1"):
        CRPN("MlpPolicy", Strict(spaces.Dict(a=spaces.Discrete(3, start=1))))
    with pytest.raises(ValueError, match=r"action with the part \[1\]"):
        CRPN("MlpPolicy", Strict()).replay_buffer.add(np.zeros(4), np.zeros(4), (1,), 0.0, True, [{}])


class Bilinear:
    """``Q = gains[choices] . amounts - |amounts|^2``, as a critic of several choices gives it."""

    def __init__(self, actions, gains, amounts=None):
        self.actions, self.gains, self.amounts = actions, gains, amounts

    def value(self, amounts, picks):
        return (self.gains[picks.unbind(-1)] * amounts).sum(-1) - amounts.square().sum(-1)

    def __call__(self, inputs):
        picks = inputs[:, 2:].nonzero()[:, 1].view(len(inputs), -1) - self.actions.choices.choices.starts
        return self.value(inputs[:, :2], picks)[:, None].expand(-1, self.actions.n_outputs)

    def given(self, amounts):
        return Bilinear(self.actions, self.gains, amounts)

    def expanded(self, outputs):
        return outputs

    def with_each_swapped(self, chosen, owners):
        logits, swapped = th.arange(len(owners)), chosen[:, None].repeat(1, len(owners), 1)
        swapped[:, logits, owners] = logits
        return self.value(self.amounts[:, None], swapped - self.actions.choices.choices.starts)


def test_the_hessian_between_choices_and_amounts_is_that_of_the_enumerated_value():
    space, count = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3])]), 20_000
    model = CRPN("LinearPolicy", Toy(spaces.Box(1, 1, (1,)), space), noise=0.01, device="cpu", seed=0)
    model.policy.action_net.weight.data = th.tensor([0.3, -0.2, 0.5, 0, -0.4, 0.1, 0.6])[:, None]
    actor, actions, gains = actor_of(model), MixedActions(model.policy), th.randn(2, 3, 2)
    steps = Batch(th.ones(count, 1), th.zeros(count, 4), np.ones(count, bool), np.zeros(count))
    exploring, distribution = Exploring(1, 0, 0, NewtonNoise()), actor.distribution(steps.obs, steps.actions)
    local = actions.local_model(Bilinear(actions, gains), distribution, exploring, model._settings())
    estimate = pathwise.estimate(actor, Signal(steps, 1.0, local=local), None, model._settings())
    found = dense(estimate.hessian, estimate.gradient).double()[2:, 2:]  # the noise's parameters come first

    def cost(outputs):
        first, second = outputs[2:4].softmax(0), outputs[4:].softmax(0)
        pairs = itertools.product(range(2), range(3))
        return -sum(first[i] * second[j] * gains[i, j].double() @ outputs[:2] for i, j in pairs)

    exact = th.autograd.functional.hessian(cost, model.policy.action_net.weight.data[:, 0].double())[:2, 2:]
    scale = (found[:2, 2:] * exact).sum() / exact.square().sum()  # the cost's unit
    assert scale > 0 and (found[:2, 2:] / scale - exact).norm() < 0.05 * exact.norm()
    assert th.allclose(found, found.T, atol=1e-4 * float(found.abs().max()))


@pytest.mark.learning
def test_the_defaults_learn_a_choice_and_its_amount():
    def pay(obs, action, rng):
        return (action[0] == 2 * (obs[0] > 0)) - ((action[1][0] - 50 - 30 * obs[0]) / 50) ** 2

    found = act(CRPN("MlpPolicy", bandits(pay, actions=ORDER), seed=0).learn(4096), np.float32([[-0.7], [0.7]]))
    assert [each[0] for each in found] == [0, 2] and [each[1][0] for each in found] == pytest.approx([29, 71], abs=6)
