"""The critic's hand-written derivatives, its loss, and the units of its values and inputs."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_crpn.critics import fitting, heads, q_network, scale
from sb3_crpn.critics.heads import Examples
from sb3_crpn.critics.q_network import QNetwork
from sb3_crpn.critics.soap import Soap

BOX = spaces.Box(-1, 1, (5,))


def actions(n_inputs=0, n_outputs=1, *names):
    return SimpleNamespace(n_inputs=n_inputs, n_outputs=n_outputs, heads=names)


class PartlyFrozen(BaseFeaturesExtractor):
    def __init__(self):
        super().__init__(BOX, 4)
        self.layers = th.nn.Sequential(th.nn.Linear(5, 3).requires_grad_(False), th.nn.Linear(3, 4), th.nn.Tanh())
        self.unused = th.nn.Linear(2, 2)

    def forward(self, obs):
        return self.layers(obs)


@pytest.mark.parametrize(
    ("space", "extractor", "layers", "model"),
    [
        (BOX, None, [8, 6], actions(2, 1)),
        (spaces.Discrete(7), None, [8], actions(0, 6, "state_value")),
        (BOX, PartlyFrozen, [4, 5, 6], actions(3, 1)),
    ],
)
def test_the_gradients_are_autograds_in_float64(space, extractor, layers, model):
    network, count = QNetwork(space, extractor and extractor(), layers, model).double(), 20
    trained = [each for each in network.parameters() if each.requires_grad]
    for parameter in trained:
        parameter.data.normal_(0, 0.4)
    inputs, returns, ages = (th.rand(count, size).double() for size in (model.n_inputs, 1, 1))
    names = model.heads
    targets = {name: th.rand(count, 1).double() for name in names}
    states = th.randint(7, (count,)) if network.looks_up else th.randn(count, 5).double()
    columns = th.rand(count, model.n_outputs).argsort(1)[:, :3]

    features = th.eye(7).double()[states] if network.looks_up else network.extractor(states) if extractor else states
    sums = network.first(th.cat([features, ages, inputs], 1))
    left, right = (q_network.FACTOR_BOUND * th.tanh(sums[:, layers[0] :] / q_network.FACTOR_BOUND)).chunk(2, 1)
    last = th.cat([network.body(sums[:, : layers[0]]), left * right, right**2], 1)
    outputs, knee = {name: head(last) for name, head in network.heads.items()}, network.value_knee
    exponent = outputs["value"].gather(1, columns).mean(1, keepdim=True) / knee
    errors, own = (knee * exponent.sinh() - returns) / exponent.cosh().detach(), outputs["variance"].exp()
    variance = own + heads.FLOOR * own.mean().detach() + heads.MIN_VARIANCE
    shares = variance.detach() ** (heads.BETA - 1) / (variance.detach() ** (heads.BETA - 1)).sum()
    centered = errors - (shares * errors).sum().detach().clamp(-heads.MAX_OFFSET, heads.MAX_OFFSET)
    size = (shares * centered**2).sum().detach().sqrt().clamp(min=1)
    surprise = (centered**2 / variance).detach().clamp(max=heads.MAX_SURPRISE)
    others = (surprise * variance.detach() / variance + variance.log()).sum()
    others += sum(((outputs[name] - targets[name]) ** 2).sum() for name in names)
    loss = ((shares * centered**2).sum() / size + (shares * variance).sum().detach() / count * others) / 2

    found, found_errors = fitting.gradients(network, Examples(states, inputs, columns, returns, ages, targets))
    th.testing.assert_close(found, list(th.autograd.grad(loss, trained, materialize_grads=True)), rtol=0, atol=1e-9)
    th.testing.assert_close(found_errors.each, errors.detach())


def table(states, returns):
    return Examples(states, returns[:, :0], states[:, None] * 0, returns, 0 * returns, {})


def values_of(network, count):
    outputs = network.at(th.arange(count))
    return outputs.expanded(outputs(th.zeros(count, 0)))[:, 0].tolist()


def fitted(states, returns):
    network = QNetwork(spaces.Discrete(int(states.max()) + 1), None, [16], actions())
    optimizer = Soap(network)
    for rate in np.geomspace(2e-2, 3e-4, 200):
        fitting.fit(network, optimizer, table(states, returns), th.randperm(len(states)), 4 if rate > 1e-3 else 1, rate)
    return values_of(network, int(states.max()) + 1)


def test_a_drift_of_all_returns_leaves_the_differences_between_values_as_they_were():
    network, states = QNetwork(spaces.Discrete(2), None, [16], actions()), th.arange(1000) % 2
    returns = (states * 3.0 * (-1) ** (th.arange(1000) // 2))[:, None]  # both means are 0, and state 1 is noisy
    optimizer = Soap(network)
    for drift in [0] * 30 + list(range(10)):
        fitting.fit(network, optimizer, table(states, returns + drift / 3), th.arange(1000), 10, 3e-3)
    assert values_of(network, 2) == pytest.approx([3, 3], abs=0.1)


@pytest.mark.parametrize("prize", [10, 1000], ids=["near", "compressed"])
def test_the_minimum_is_the_mean_where_returns_are_skewed_and_of_unequal_variance(prize):
    states = th.arange(2000) % 2
    returns = th.where(states > 0, 1.0 * prize * (th.arange(2000) % 40 == 1), -0.3)[:, None]  # one in twenty of state 1 pays
    assert fitted(states, returns) == pytest.approx([-0.3, prize / 20], abs=0.03, rel=0.06)


def test_a_far_value_costs_the_near_ones_no_precision():
    states = th.arange(1500) % 3
    assert fitted(states, th.tensor([0.1, 0.2, -1e4])[states, None]) == pytest.approx([0.1, 0.2, -1e4], abs=0.02, rel=0.05)


def test_the_values_unit_leaves_a_runaway_episode_behind_and_comes_back_for_the_next():
    network, rng = QNetwork(BOX, None, [4], actions()), np.random.default_rng(0)
    far, near = rng.normal(-1e6, 1e5, 500), rng.normal(-5, 1, 500)
    for recent in [far] + [near] * 80:
        scale.follow_returns(network, np.append(far, near), recent)
    assert float(network.values.mean) == pytest.approx(-5, abs=3.5) and float(network.values.std) < 3.5
    scale.follow_returns(network, np.append(far, near), far)
    assert float(network.values.std) > 1e4


def test_the_inputs_unit_does_too_and_the_near_values_stay_as_they_were():
    network, rng = QNetwork(BOX, None, [8], actions()), np.random.default_rng(0)
    network.heads.value.weight.data.normal_()
    far, near = (np.float32(rng.normal(0, spread, (500, 5))) for spread in (100, 1))
    far -= far.mean(0)
    network.observe(far, far)
    probes = th.from_numpy(near[:20] / 3)
    before = network.at(network.prepare(probes))(th.zeros(20, 0))
    network.observe(near, near)
    after = network.at(network.prepare(probes))(th.zeros(20, 0))
    assert network.observations[0].scale.max() < 3.5 and (after - before).norm() < 0.05 * (before - before.mean()).norm()
