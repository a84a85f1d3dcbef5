"""
Fitting the action-value network to examples: the hot loop. Its layers are differentiated by hand, since at these sizes
autograd's bookkeeping costs a fifth of a run's CPU. A user's features extractor goes through autograd.
"""

import math

import torch as th

from sb3_crpn.critics import q_network
from sb3_crpn.critics.heads import Errors, Examples, loss_slopes
from sb3_crpn.critics.q_network import QNetwork
from sb3_crpn.critics.soap import Soap
from sb3_crpn.policies.layers import full_precision
from sb3_crpn.solvers.model import NumericalError

OFFSET_RATE = 0.5
aten = th.ops.aten


@th.no_grad()
def gradients(network: QNetwork, examples: Examples) -> tuple[list[th.Tensor], Errors]:
    """Of the loss, for each trainable parameter in order, and the errors."""
    features, width = examples.states, network.layers[0]
    if network.extractor is not None:
        with th.enable_grad():
            features = full_precision(network.extractor(features))
    inputs = th.cat([examples.ages, examples.inputs], 1)
    sums = network.of_states(features).addmm_(inputs, network.first.weight[:, network.n_features :].T)
    hidden, tape = sums[:, :width].contiguous(), []
    for linear, norm in network.hidden_layers():
        summed = hidden if linear is network.first else th.addmm(linear.bias, hidden, linear.weight.T)
        normed, *moments = th.native_layer_norm(summed, norm.normalized_shape, norm.weight, norm.bias, norm.eps)
        tape.append((linear, norm, hidden, summed, normed, moments))
        hidden = th.nn.functional.silu(normed)
    left, right = (factors := network.factors(sums)).tensor_split(2, 1)
    last = th.cat([hidden, left * right, right * right], 1)

    names, linears = zip(*network.heads.items(), strict=True)
    weight, sizes = th.cat([head.weight for head in linears]), [head.out_features for head in linears]
    outputs = dict(zip(names, th.addmm(th.cat([head.bias for head in linears]), last, weight.T).split(sizes, 1), strict=True))
    errors = Errors.of(outputs, examples, network.value_knee)
    slopes = th.cat([*map(loss_slopes(outputs, examples, errors).__getitem__, names)], 1)

    found = [each for pair in zip((slopes.T @ last).split(sizes), slopes.sum(0).split(sizes), strict=True) for each in pair]
    of_cross, of_square = (slopes @ weight[:, hidden.shape[1] :]).tensor_split(2, 1)
    of_factors = th.cat([of_cross * right, th.addcmul(of_cross * left, of_square, right, value=2)], 1)
    of_factors = aten.tanh_backward.default(of_factors, factors / q_network.FACTOR_BOUND)
    weight = weight[:, : hidden.shape[1]]
    for linear, norm, before, summed, normed, moments in reversed(tape):
        slopes = aten.silu_backward.default(slopes @ weight, normed)
        slopes, *of_norm = aten.native_layer_norm_backward.default(
            slopes, summed, norm.normalized_shape, *moments, norm.weight, norm.bias, [True] * 3
        )
        weight = linear.weight
        if linear is network.first:
            slopes = th.cat([slopes, of_factors], 1)
            found = [_first_gradient(network, slopes, features, inputs), slopes.sum(0), *of_norm, *found]
        else:
            found = [slopes.T @ before, slopes.sum(0), *of_norm, *found]
    if network.extractor is not None and features.requires_grad:
        own = [each for each in network.extractor.parameters() if each.requires_grad]
        found = [*th.autograd.grad(features, own, slopes @ weight[:, : network.n_features], materialize_grads=True), *found]
    elif network.extractor is not None:
        found = [*(th.zeros_like(each) for each in network.extractor.parameters() if each.requires_grad), *found]
    return found, errors


@th.no_grad()
def errors_of(network: QNetwork, examples: Examples) -> Errors:
    outputs = network.at(examples.states, examples.ages).heads(examples.inputs, "value", "variance")
    return Errors.of(outputs, examples, network.value_knee)


def _first_gradient(network: QNetwork, slopes: th.Tensor, features: th.Tensor, inputs: th.Tensor) -> th.Tensor:
    by_input = slopes.new_empty(network.first.weight.T.shape)
    if network.looks_up:
        by_input[: network.n_features].zero_().index_add_(0, features, slopes)
    else:
        th.mm(features.T, slopes, out=by_input[: network.n_features])
    th.mm(inputs.T, slopes, out=by_input[network.n_features :])
    return by_input.T


def fit(network: QNetwork, optimizer: Soap, examples: Examples, order: th.Tensor, n_batches: int, rate: float) -> float:
    """On the rows in ``order``. Gives the mean squared error."""
    errors = []
    for minibatch in examples.minibatches(order, min(n_batches, len(order))):
        found, own = gradients(network, minibatch)
        optimizer.step(found, rate)
        # Over a long horizon all values drift together. Left to the optimizer, those of low weight would lag behind.
        network.heads.value.bias.data.sub_(own.offset, alpha=OFFSET_RATE)
        errors.append(own.each)
    if not math.isfinite(error := float(th.cat(errors).square().mean())):
        raise NumericalError("the critic's loss is not finite")
    return error
