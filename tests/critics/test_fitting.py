"""The critic's hand-written derivatives, and its loss."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_crpn.critics import fitting
from sb3_crpn.critics.q_network import QNetwork
from sb3_crpn.critics.soap import Soap

BOX = spaces.Box(-1, 1, (5,))


class PartlyFrozen(BaseFeaturesExtractor):
    def __init__(self):
        super().__init__(BOX, 4)
        self.layers = th.nn.Sequential(th.nn.Linear(5, 3).requires_grad_(False), th.nn.Linear(3, 4), th.nn.Tanh())
        self.unused = th.nn.Linear(2, 2)

    def forward(self, obs):
        return self.layers(obs)


@pytest.mark.parametrize(
    ("space", "extractor", "layers", "n_actions", "n_outputs"),
    [(BOX, None, [8, 6], 2, 1), (spaces.Discrete(7), None, [8], 0, 7), (BOX, PartlyFrozen, [4, 5, 6], 3, 1)],
)
def test_the_gradients_are_autograds_in_float64(space, extractor, layers, n_actions, n_outputs):
    network, count = QNetwork(space, extractor and extractor(), layers, n_actions, n_outputs).double(), 20
    trained = [each for each in network.parameters() if each.requires_grad]
    for parameter in trained:
        parameter.data.normal_(0, 0.5)
    n_extras = sum(head.out_features for head in network.heads()[1:-1]) + (n_outputs > 1)
    inputs, returns, extras, weights = (th.rand(count, size).double() for size in (1 + n_actions, 1, n_extras, n_extras))
    states = th.randint(7, (count,)) if network.looks_up else th.randn(count, 5).double()
    columns = th.rand(count, max(n_outputs - 1, 1)).argsort(1)[:, :3]

    features = th.eye(7).double()[states] if network.looks_up else network.extractor(states) if extractor else states
    hidden = network.body(network.first(th.cat([features, inputs], 1)))
    outputs = th.cat([head(hidden) for head in network.heads()], 1)
    errors, spread = outputs.gather(1, columns).mean(1) - returns[:, 0], outputs[:, -1].exp()
    variance = spread + fitting.FLOOR * spread.mean().detach() + fitting.MIN_VARIANCE
    emphasis = variance.detach() ** fitting.BETA
    offset = ((emphasis / variance * errors).sum() / (emphasis / variance).sum()).detach()
    loss = (emphasis * ((errors - offset) ** 2 / variance + variance.log())).sum()
    loss += emphasis.mean() * (weights * (outputs[:, -1 - n_extras : -1] - extras) ** 2).sum()
    loss /= 2 * (emphasis / variance.detach()).sum()

    found, found_errors = fitting.gradients(network, fitting.Examples(states, inputs, columns, returns, extras, weights))
    th.testing.assert_close(found, list(th.autograd.grad(loss, trained, materialize_grads=True)), rtol=0, atol=1e-10)
    th.testing.assert_close(tuple(found_errors), (errors.detach()[:, None], offset))


def test_a_drift_of_all_returns_leaves_the_differences_between_values_as_they_were():
    network, states = QNetwork(spaces.Discrete(2), None, [16], 0, 1), th.arange(1000) % 2
    returns = (states * 3.0 * (-1) ** (th.arange(1000) // 2))[:, None]  # both means are 0, and state 1 is noisy
    optimizer, blank = Soap(network), returns[:, :0]
    for drift in [0] * 30 + list(range(10)):
        examples = fitting.Examples(states, 0 * returns, states[:, None] * 0, returns + drift / 3, blank, blank)
        fitting.fit(network, optimizer, examples, th.arange(1000), [3e-3] * 10)
    assert network.at(th.arange(2))(th.zeros(2, 0))[:, 0].tolist() == pytest.approx([3, 3], abs=0.1)


def test_the_minimum_is_the_mean_where_returns_are_skewed_and_of_unequal_variance():
    network, states = QNetwork(spaces.Discrete(2), None, [16], 0, 1), th.arange(2000) % 2
    returns = th.where(states > 0, 10.0 * (th.arange(2000) % 40 == 1), -0.3)[:, None]  # one in twenty of state 1 pays
    examples = fitting.Examples(states, th.zeros(2000, 1), states[:, None] * 0, returns, returns[:, :0], returns[:, :0])
    optimizer = Soap(network)
    for rate in np.geomspace(1e-2, 3e-4, 100):
        fitting.fit(network, optimizer, examples, th.randperm(2000), [rate] * 4)
    assert network.at(th.arange(2))(th.zeros(2, 0))[:, 0].tolist() == pytest.approx([-0.3, 0.5], abs=0.03)
