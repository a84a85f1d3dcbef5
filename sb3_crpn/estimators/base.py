"""What an estimator returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch as th

from sb3_crpn.critics.base import Data, Signal
from sb3_crpn.parts import Settings
from sb3_crpn.policies.actor import Actor
from sb3_crpn.rollouts.batch import Batch
from sb3_crpn.solvers import AUTO_DENSE_SIZE
from sb3_crpn.solvers.model import Operator


class Damping(NamedTuple):
    """
    How far a norm must hold back the directions that barely move the actions: the noisier the gradient, the more.

    :param overall: Added to every eigenvalue of the Fisher matrix, in a layer in units of its inputs' mean square
    :param outputs: Added to those of each layer's output factor, in units of their mean
    :param inputs: The same for its input factor. With it, a Gaussian's head gets none for its outputs, where a narrow
        noise in one action would hold back all the others.
    """

    overall: float
    outputs: float
    inputs: float = 0.0


class Accuracy(NamedTuple):
    """
    How well it is worth solving the model, for the solver "auto".

    :param dense_size: The most parameters for which an exact solve is worth its products
    """

    tolerance: float
    max_products: int
    dense_size: int = AUTO_DENSE_SIZE


@dataclass(frozen=True)
class Estimate:
    """
    The cost's sampled derivatives. They are valid while the parameters stand still.

    :param states: Where they were taken, with actions that the policy drew there
    :param hessian: None if the update goes without
    :param halves: Its terms from two independent halves of the sample, where its reliability is to be measured
    :param share: The first half's share of the sample
    :param error: A vector as large as the gradient's sampling error is, where the sample can show that
    """

    gradient: th.Tensor
    states: Batch
    hessian: Operator | None
    halves: list[Operator]
    share: float
    damping: Damping
    accuracy: Accuracy
    error: th.Tensor | None = None
    probe_every: int = 1


Estimator = Callable[[Actor, Signal, Data, Settings], Estimate]


def sampling_error(terms: list[th.Tensor], share: float) -> th.Tensor | None:
    """Of the sum of two independent halves' terms: their difference, weighted to have mean zero and the sum's variance."""
    if len(terms) < 2:
        return None
    ratio = ((1 - share) / share) ** 0.5
    return terms[0] * ratio - terms[1] / ratio
