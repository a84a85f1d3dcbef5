"""
The action-value network's heads: their targets, and the derivative of their loss. All functions are pure.

- ``value``: the lambda-return, standardized, and compressed far from its mean.
- ``variance``: the logarithm of the variance of that head's error.
- ``short_value``: the same with a short horizon, which guides the slope of continuous actions.
- ``state_value``: the state's own value, for where it is not known which actions are legal.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch as th

from sb3_crpn.rollouts.batch import map_obs

MAX_EXPONENT = 20.0
MIN_VARIANCE = 1e-4  # in standardized units
FLOOR = 0.25  # of the mean variance, so that what the critic has yet to learn is never passed over as noise
BETA = 0.5  # an error's weight is its variance to the power BETA - 1
MAX_OFFSET = 0.5  # of the mean error, which is left out of the loss. A larger one comes from a few far returns.
SHORT_WEIGHT = 3.0  # of that head's loss, beside the value's
MAX_SURPRISE = 50.0  # a squared error over its predicted variance


class Examples(NamedTuple):
    """
    Rows for the network to fit.

    :param states: As ``QNetwork.prepare`` gives them
    :param inputs: The encoded actions
    :param columns: The value head's outputs whose mean is the action's value
    :param returns: (n, 1), standardized
    :param ages: (n, 1): 0 for the replay's newest step, and at most 1 for its oldest
    :param targets: Of the heads that have a plain squared error, by name, (n, 1)
    """

    states: Any
    inputs: th.Tensor
    columns: th.Tensor
    returns: th.Tensor
    ages: th.Tensor
    targets: dict[str, th.Tensor]

    def at(self, rows: th.Tensor) -> "Examples":
        return Examples._make(map_obs(lambda x: x.index_select(0, rows), field) for field in self)

    def minibatches(self, order: th.Tensor, count: int) -> Iterator["Examples"]:
        return map(self.at, order.tensor_split(count))


def expanded(outputs: th.Tensor, knee: float) -> th.Tensor:
    """Linear up to about ``knee``, and exponential beyond, so that one network holds values of very different sizes."""
    return knee * (outputs / knee).clamp(-MAX_EXPONENT, MAX_EXPONENT).sinh()


def compressed(values: th.Tensor, knee: float) -> th.Tensor:
    """The inverse of ``expanded``."""
    return knee * (values / knee).asinh()


class Errors(NamedTuple):
    """
    Of the action values, each (n, 1).

    :param each: The error of the expanded value, over ``stretch``, which is that value's derivative in the output
    :param weights: They add up to 1. They do not depend on the return, so the loss is least at the mean return.
    :param variance: As predicted, and ``own_variance`` the part of that which the head gives
    """

    each: th.Tensor
    stretch: th.Tensor
    weights: th.Tensor
    variance: th.Tensor
    own_variance: th.Tensor

    @classmethod
    def of(cls, outputs: Mapping[str, th.Tensor], examples: Examples, knee: float) -> "Errors":
        exponent = outputs["value"].gather(1, examples.columns).mean(1, keepdim=True).div_(knee)
        stretch = exponent.clamp_(-MAX_EXPONENT, MAX_EXPONENT).cosh()
        errors = exponent.sinh_().mul_(knee).sub_(examples.returns).div_(stretch)
        own = outputs["variance"].clamp(max=MAX_EXPONENT).exp_()
        variance = own + (FLOOR * own.mean() + MIN_VARIANCE)
        weights = variance.pow(BETA - 1)
        return cls(errors, stretch, weights.div_(weights.sum()), variance, own)

    @property
    def mean(self) -> th.Tensor:
        return (self.weights * self.each).sum()

    @property
    def offset(self) -> th.Tensor:
        return self.mean.clamp(-MAX_OFFSET, MAX_OFFSET)


def loss_slopes(outputs: Mapping[str, th.Tensor], examples: Examples, errors: Errors) -> dict[str, th.Tensor]:
    """
    The loss's derivative in each head's outputs. The value's loss is its weighted squared error, less the offset. That of
    the variance is the Gaussian likelihood's (after Seitzer et al., 2022). It and the state's value have the weight that a
    likelihood would give them, and the short horizon has the value's weights.
    """
    n_columns, centered = examples.columns.shape[1], errors.each - errors.offset
    unit = (errors.weights * errors.variance).sum() / len(centered)
    # Or a surprise would swamp the optimizer's moments
    size = (errors.weights * centered.square()).sum().sqrt_().clamp_(min=1)
    of_value = (errors.weights * centered).div_(n_columns * size).expand(-1, n_columns)
    surprise = centered.square().div_(errors.variance).clamp_(max=MAX_SURPRISE)
    weights = dict(state_value=unit, short_value=SHORT_WEIGHT * errors.weights)
    return dict(
        value=th.zeros_like(outputs["value"]).scatter_(1, examples.columns, of_value),
        variance=(1 - surprise).mul_(unit / 2).mul_(errors.own_variance).div_(errors.variance),
        **{name: (outputs[name] - targets).mul_(weights[name]) for name, targets in examples.targets.items()},
    )
