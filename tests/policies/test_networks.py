import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_crpn import ACRPN, CRPN
from sb3_crpn.policies.actor import Actor
from sb3_crpn.rollouts.acting import Sampler, is_plain_mlp
from sb3_crpn.rollouts.noise import Noise
from tests.helpers import Hook, Toy, actor_vector, logged

pytestmark = pytest.mark.usefixtures("few_states")
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
VECTOR = spaces.Box(-1, 1, (4,))


class Extractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, middle):
        super().__init__(observation_space, 8)
        self.first, self.middle, self.unused = nn.Linear(4, 8), middle(), nn.Linear(2, 2)

    def forward(self, obs):
        return self.middle(self.first(obs))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x):
        return self.layer(x.view(-1, 2, 4)).flatten(1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 8, batch_first=True)

    def forward(self, x):
        return self.lstm(x.view(-1, 2, 4))[0][:, -1]


class OnceOnly(th.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @th.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class StoredSlope(th.autograd.Function):
    @staticmethod
    def forward(ctx, x, function):
        ctx.slope = th.func.grad(lambda x: function(x).sum())(x.detach())
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope, None


class Twice(th.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def with_middle(algorithm, middle, **kwargs):
    policy_kwargs = dict(features_extractor_class=Extractor, features_extractor_kwargs=dict(middle=middle), net_arch=[8])
    return algorithm("MlpPolicy", Toy(), n_steps=32, policy_kwargs=policy_kwargs, seed=0, **kwargs)


def changed_by_training(model, steps=96):
    before = copy.deepcopy(model.policy.state_dict())
    assert not any(log["train/update_skipped"] for log in logged(model, steps))
    return {name for name, parameter in model.policy.named_parameters() if not th.equal(parameter, before[name])}


@pytest.mark.parametrize(
    "middle",
    [
        Attention,
        Recurrent,
        lambda: nn.ReLU(inplace=True),
        lambda: nn.Dropout(0.5),
        lambda: nn.BatchNorm1d(8),
        lambda: nn.LayerNorm(8),
        lambda: Apply(Twice.apply),
        lambda: Apply(lambda x: StoredSlope.apply(x, th.relu)),  # whose curvature really is zero
    ],
)
def test_unusual_layers_train(algorithm, middle):
    model = with_middle(algorithm, middle, ent_coef=0.01)  # or the noise would start where it is meant to stay
    names = {name for name, _ in model.policy.named_parameters() if "value" not in name and "unused" not in name}
    assert names <= changed_by_training(model)


def test_rollout_and_update_see_the_same_function_under_dropout(algorithm):
    def train(middle):
        model = with_middle(algorithm, middle)
        return actor_vector(model.learn(64, Hook(rollout_end=lambda callback: model.policy.set_training_mode(True))))

    assert th.equal(train(lambda: nn.Dropout(0.5)), train(nn.Identity))


@pytest.mark.parametrize("algorithm", [CRPN, ACRPN])
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (OnceOnly.apply, "OnceOnly"),
        (lambda x: StoredSlope.apply(x, th.tanh), "StoredSlope"),
        (lambda x: StoredSlope.apply(x, nn.functional.elu), "StoredSlope"),
        (lambda x: th.cdist(x, th.eye(8).to(x), p=1), "cdist"),
    ],
)
def test_an_operation_with_no_second_derivative_is_named_with_a_way_out(algorithm, function, name):
    with pytest.raises(ValueError, match=f"{name}.*hessian=None"):
        with_middle(algorithm, lambda: Apply(function)).learn(32)
    assert "features_extractor.first.weight" in changed_by_training(
        with_middle(algorithm, lambda: Apply(function), hessian=None)
    )


def test_frozen_and_unused_parameters_stay_and_the_rest_train(algorithm):
    model = with_middle(algorithm, nn.Tanh, ent_coef=0.01).learn(32)
    frozen = {"features_extractor.first.weight", "action_net.bias"}
    for name in frozen:
        model.policy.get_parameter(name).requires_grad_(False)
    expected = {
        name
        for name, _ in model.policy.named_parameters()
        if "unused" not in name and (model.use_critic or "value" not in name)
    }
    assert changed_by_training(model) == expected - frozen


def test_the_critic_never_moves_a_shared_extractor():
    class StandStill:
        def solve(self, model, alpha):
            return model.solution(0 * model.gradient, alpha, True)

    changed = changed_by_training(with_middle(CRPN, nn.Tanh, solver=StandStill()))
    assert changed and all("value" in name for name in changed - {"log_std"})  # a wide start sets the noise


@pytest.mark.parametrize(
    ("policy", "observation_space", "action_space"),
    [
        ("MlpPolicy", spaces.Box(-1, 1, (2, 3), np.float64), spaces.Box(-2, 3, (2, 2))),
        ("MlpPolicy", spaces.Discrete(5), spaces.MultiDiscrete([2, 3])),
        ("MlpPolicy", spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)),
        ("MlpPolicy", spaces.MultiBinary(3), spaces.Box(0, 1, (1,), np.float64)),
        ("CnnPolicy", IMAGE, spaces.Discrete(3)),
        ("MultiInputPolicy", spaces.Dict(image=IMAGE, vector=VECTOR, index=spaces.Discrete(3)), spaces.Discrete(2)),
        ("LinearPolicy", VECTOR, VECTOR),
        ("SoftmaxMlpPolicy", VECTOR, VECTOR),
        ("SoftmaxMlpPolicy", VECTOR, spaces.Discrete(2)),
        (ActorCriticPolicy, VECTOR, VECTOR),
    ],
)
@pytest.mark.parametrize("sampling", [dict(n_steps=12), dict(n_episodes=2)])
def test_spaces_and_policies_train_save_load_and_predict(
    algorithm, policy, observation_space, action_space, sampling, tmp_path
):
    small = dict(features_extractor_kwargs=dict(features_dim=16)) if policy == "CnnPolicy" else {}
    env = Toy(observation_space, action_space, 5, lambda env, action: float(np.sum(action)), truncate=True)
    model = algorithm(policy, env, seed=0, policy_kwargs=small, **sampling)
    assert "action_net.weight" in changed_by_training(model, 20)
    model.save(tmp_path / "model")
    obs = observation_space.sample()
    action = algorithm.load(tmp_path / "model").predict(obs, deterministic=True)[0]
    assert action.shape == action_space.shape and np.array_equal(action, model.predict(obs, deterministic=True)[0])


@pytest.mark.parametrize("policy", ["MlpPolicy", "LinearPolicy", "SoftmaxMlpPolicy"])
def test_a_policy_saved_alone_or_copied_keeps_its_scaling(policy, tmp_path):
    original = CRPN(policy, Toy(spaces.Box(5, 9, (4,)), spaces.Box(0, 10, (2,))), n_steps=32).learn(64).policy
    original.save(tmp_path / "policy")
    obs = original.observation_space.sample()
    expected = original.predict(obs, deterministic=True)[0]
    copies = [type(original).load(tmp_path / "policy"), copy.deepcopy(original)]
    original.unit_scaling.observations[0].shift += 100
    assert all(np.array_equal(each.predict(obs, deterministic=True)[0], expected) for each in copies)


@pytest.mark.parametrize(
    "action_space", [spaces.Box(2, 8, (2,)), spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]
)
def test_the_fast_sampler_draws_from_the_policys_distribution(action_space):
    policy = (
        CRPN("MlpPolicy", Toy(spaces.Box(5, 9, (4,)), action_space), n_steps=64, n_critic_updates=8, seed=0, device="cpu")
        .learn(512)
        .policy
    )
    obs = np.tile(np.float32([5, 9, 6, 80]), (40_000, 1))
    fast, reference = (
        Sampler(policy, Noise(np.random.default_rng(0)))(obs, None)[0],
        policy.get_distribution(th.as_tensor(obs)).sample().detach().numpy(),
    )
    assert is_plain_mlp(policy)
    np.testing.assert_allclose([fast.mean(0), fast.std(0)], [reference.mean(0), reference.std(0)], atol=0.04)


def test_a_policy_that_overrides_what_ppo_calls_is_obeyed(algorithm):
    class Masked(ActorCriticPolicy):
        def _masked(self, obs):
            logits = self.get_distribution(obs).distribution.logits
            return self.action_dist.proba_distribution(logits - 1e8 * th.eye(3).to(logits)[0])

        def forward(self, obs, deterministic=False):
            actions = self._masked(obs).get_actions(deterministic)
            return actions, *self.evaluate_actions(obs, actions)[:2]

        def evaluate_actions(self, obs, actions):
            return self.predict_values(obs), self._masked(obs).log_prob(actions), None

    model = algorithm(Masked, Toy(action_space=spaces.Discrete(3)), n_steps=64, seed=0).learn(64)
    assert model.rollout_buffer.actions.min() == 1
    np.testing.assert_allclose(model.rollout_buffer.log_probs, np.log(0.5), atol=0.05)


def test_initial_actions_fit_the_range_unless_the_noise_is_given():
    env = Toy(action_space=spaces.Box(np.float32([0, -100]), np.float32([1, 100])))
    for policy_kwargs, std in [({}, [0.25, 50]), (dict(log_std_init=0.0), [1, 1])]:
        policy = CRPN("MlpPolicy", env, policy_kwargs=policy_kwargs, critic="value", device="cpu").policy
        normal = policy.get_distribution(th.zeros(1, 4)).distribution
        assert normal.mean[0].tolist() == [0.5, 0] and normal.stddev[0].tolist() == pytest.approx(std)


def test_observation_statistics_are_those_of_all_batches_and_move_only_between_updates():
    model, seen, counts = CRPN("MlpPolicy", Toy(spaces.Box(5, 9, (4,))), n_steps=16, device="cpu"), [], set()
    moments = model.policy.unit_scaling.observations[0]
    model.learn(
        48, Hook(lambda _: counts.add(int(moments.count)), lambda _: seen.extend(model.rollout_buffer.observations[:, 0]))
    )
    assert counts == {0, 16, 32}
    np.testing.assert_allclose([moments.mean.numpy(), moments.std.numpy()], [np.mean(seen, 0), np.std(seen, 0)], rtol=1e-5)


@pytest.mark.parametrize(
    ("policy", "task", "size"), [("LinearPolicy", "CartPole-v1", 8), ("MlpPolicy", "Humanoid-v4", 29_410)]
)
def test_actor_sizes(policy, task, size):
    assert sum(Actor.of(CRPN(policy, task).policy).sizes) == size


@pytest.mark.parametrize(
    "env",
    [
        Toy(action_space=spaces.Discrete(3, start=-1)),
        Toy(action_space=spaces.MultiDiscrete([2, 2], start=[0, 1])),
        Toy(spaces.Discrete(3, start=1)),
    ],
)
def test_a_space_that_does_not_start_at_zero_is_refused(algorithm, env):
    with pytest.raises(ValueError, match="start="):
        algorithm("MlpPolicy", env)


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([[2, 3], [3, 2]]), spaces.MultiBinary([2, 2])])
def test_actions_with_two_axes_are_refused_with_the_remedy(algorithm, space):
    with pytest.raises(ValueError, match=f"{type(space).__name__}.*Flatten"):
        algorithm("MlpPolicy", Toy(action_space=space))
