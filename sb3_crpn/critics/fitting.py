"""
Fitting the action-value network to examples: the hot loop. Its layers are differentiated by hand, since at these sizes
autograd's bookkeeping costs as much as their arithmetic. A user's features extractor goes through autograd.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch as th

from sb3_crpn.critics.q_network import QNetwork
from sb3_crpn.critics.soap import Soap
from sb3_crpn.policies.layers import full_precision
from sb3_crpn.rollouts.batch import map_obs
from sb3_crpn.solvers.model import NumericalError

MIN_VARIANCE = 1e-4  # in standardized units
FLOOR = 0.25  # of the mean variance, so that what the critic has yet to learn is never passed over as noise
BETA = 0.5
OFFSET_RATE = 0.5
aten = th.ops.aten


class Examples(NamedTuple):
    """
    Rows for the network to fit, in standardized units.

    :param states: As ``QNetwork.prepare`` gives them
    :param inputs: The step's age, and its encoded action
    :param columns: The outputs whose mean is the action's value
    :param returns: (n, 1)
    :param extras: The targets of the outputs that come last but for the log-variance, and ``weights`` their weights
    """

    states: Any
    inputs: th.Tensor
    columns: th.Tensor
    returns: th.Tensor
    extras: th.Tensor
    weights: th.Tensor

    def minibatches(self, order: th.Tensor, count: int) -> Iterator["Examples"]:
        """The narrow fields are shuffled at once. The states, which can be wide, are read as they are needed."""
        fields = [field.index_select(0, order).tensor_split(count) for field in self[1:]]
        for index, *others in zip(order.tensor_split(count), *fields, strict=True):
            yield Examples(map_obs(lambda x, index=index: x.index_select(0, index), self.states), *others)


class Errors(NamedTuple):
    """Of the action values: (n, 1), and their weighted mean."""

    each: th.Tensor
    offset: th.Tensor


def loss_slopes(outputs: th.Tensor, examples: Examples) -> tuple[th.Tensor, Errors]:
    """
    The loss's derivative in the outputs, and the errors. The loss takes those less their offset, as ``e``.

    With the predicted variance ``v`` of the return, the loss is ``sum w (e^2 / v + log v) / 2``, plus the extras' weighted
    squared errors, halved. ``w = v^BETA`` is held constant (Seitzer et al., 2022), and so is a divisor that gives the
    squared errors a total weight of 1, or a surprise would swamp the optimizer's moments. The weights depend on the state
    and the action alone, so the minimum is still the mean return.
    """
    count, n_columns = examples.columns.shape
    errors = outputs.gather(1, examples.columns).mean(1, keepdim=True).sub_(examples.returns)
    spread = outputs[:, -1:].clamp(max=20).exp_()
    variance = spread + (FLOOR * spread.mean() + MIN_VARIANCE)
    emphasis = variance**BETA
    weights = emphasis / variance
    total = weights.sum()
    weights /= total
    of_extras = outputs[:, -1 - examples.extras.shape[1] : -1] - examples.extras
    of_extras.mul_(examples.weights).mul_(emphasis.mean() / total)
    centered = errors - (offset := (weights * errors).sum())
    of_variance = th.addcdiv(errors.new_ones(()), centered.square(), variance, value=-1).mul_(spread).mul_(weights).div_(2)
    slopes = th.cat([outputs.new_zeros(count, outputs.shape[1] - of_extras.shape[1] - 1), of_extras, of_variance], 1)
    return slopes.scatter_(1, examples.columns, (weights * centered / n_columns).expand(-1, n_columns)), Errors(errors, offset)


@th.no_grad()
def gradients(network: QNetwork, examples: Examples) -> tuple[list[th.Tensor], Errors]:
    """Of the loss, for each trainable parameter in order, and the errors."""
    layers, heads, features = network.hidden_layers(), network.heads(), examples.states
    if network.extractor is not None:
        with th.enable_grad():
            features = full_precision(network.extractor(features))
    hidden = network.of_states(features).addmm_(examples.inputs, network.first.weight[:, network.n_features :].T)
    tape = []
    for linear, norm in layers:
        summed = hidden if linear is network.first else th.addmm(linear.bias, hidden, linear.weight.T)
        normed, *moments = th.native_layer_norm(summed, norm.normalized_shape, norm.weight, norm.bias, norm.eps)
        tape.append((linear, norm, hidden, summed, normed, moments))
        hidden = th.nn.functional.silu(normed)
    weight = th.cat([head.weight for head in heads])
    slopes, errors = loss_slopes(th.addmm(th.cat([head.bias for head in heads]), hidden, weight.T), examples)

    sizes = [head.out_features for head in heads]
    found = [each for pair in zip((slopes.T @ hidden).split(sizes), slopes.sum(0).split(sizes), strict=True) for each in pair]
    for linear, norm, before, summed, normed, moments in reversed(tape):
        slopes = aten.silu_backward.default(slopes @ weight, normed)
        slopes, *of_norm = aten.native_layer_norm_backward.default(
            slopes, summed, norm.normalized_shape, *moments, norm.weight, norm.bias, [True] * 3
        )
        weight = linear.weight
        if linear is network.first:
            found = [_first_gradient(network, slopes, features, examples.inputs), slopes.sum(0), *of_norm, *found]
        else:
            found = [slopes.T @ before, slopes.sum(0), *of_norm, *found]
    if network.extractor is not None and features.requires_grad:
        own = [each for each in network.extractor.parameters() if each.requires_grad]
        found = [*th.autograd.grad(features, own, slopes @ weight[:, : network.n_features], materialize_grads=True), *found]
    elif network.extractor is not None:
        found = [*(th.zeros_like(each) for each in network.extractor.parameters() if each.requires_grad), *found]
    return found, errors


def _first_gradient(network: QNetwork, slopes: th.Tensor, features: th.Tensor, inputs: th.Tensor) -> th.Tensor:
    by_input = slopes.new_empty(network.first.weight.T.shape)
    if network.looks_up:
        by_input[: network.n_features].zero_().index_add_(0, features, slopes)
    else:
        th.mm(features.T, slopes, out=by_input[: network.n_features])
    th.mm(inputs.T, slopes, out=by_input[network.n_features :])
    return by_input.T


def fit(network: QNetwork, optimizer: Soap, examples: Examples, order: th.Tensor, rates: Sequence[float]) -> float:
    """On the rows in ``order``, in a minibatch for each learning rate. Gives the mean squared error."""
    errors = []
    for minibatch, rate in zip(examples.minibatches(order, min(len(rates), len(order))), rates, strict=False):
        found, own = gradients(network, minibatch)
        optimizer.step(found, rate)
        # Over a long horizon all values drift together. Left to the optimizer, those of low weight would lag behind.
        network.head.bias.data.sub_(own.offset, alpha=OFFSET_RATE)
        errors.append(own.each)
    if not math.isfinite(error := float(th.cat(errors).square().mean())):
        raise NumericalError("the critic's loss is not finite")
    return error
