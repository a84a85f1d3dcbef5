"""
The norm of the cubic term, as a change of variables ``s = W y``: solvers see ``W^T g``, ``W^T H W`` and ``|y|``.
"""

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch as th
from torch import nn

from sb3_crpn.estimators.base import Estimate
from sb3_crpn.parts import Part, Settings, moving_average
from sb3_crpn.policies.actor import Actor
from sb3_crpn.policies.layers import MAX_FACTOR_SIZE, Rescaled, full_precision, plain_class
from sb3_crpn.policies.scaling import scaling_of
from sb3_crpn.rollouts.batch import Batch
from sb3_crpn.solvers.model import require_finite

DIAGONAL_PROBES = 8
PATCH_FRAMES = 16
LOG_STD_FISHER = 2.0


class Coordinates:
    """``W = I``."""

    def to_step(self, vector: th.Tensor) -> th.Tensor:
        """``W y``."""
        return vector

    def to_gradient(self, vector: th.Tensor) -> th.Tensor:
        """``W^T g``."""
        return vector

    def noise(self, like: th.Tensor) -> th.Tensor:
        """A standard normal ``y``."""
        return th.randn_like(like)


@dataclass(frozen=True)
class _KroneckerBlock:
    """A linear layer: where its ``[weight, bias]`` matrix is in theta, and its factors' eigenvectors (None if diagonal)."""

    index: th.Tensor
    outputs: th.Tensor | None
    inputs: th.Tensor | None


@dataclass(frozen=True)
class _KroneckerCoordinates(Coordinates):
    """``W`` is a rotation within each block, times ``scale``."""

    blocks: list[_KroneckerBlock]
    scale: th.Tensor

    def _rotate(self, vector: th.Tensor, into_eigenbasis: bool) -> th.Tensor:
        result = vector.clone()
        for block in self.blocks:
            matrix = vector[block.index]
            if block.outputs is not None:
                matrix = (block.outputs.T if into_eigenbasis else block.outputs) @ matrix
            if block.inputs is not None:
                matrix = matrix @ (block.inputs if into_eigenbasis else block.inputs.T)
            result[block.index] = matrix
        return result

    def to_step(self, vector: th.Tensor) -> th.Tensor:
        return self._rotate(self.scale * vector, into_eigenbasis=False)

    def to_gradient(self, vector: th.Tensor) -> th.Tensor:
        return self.scale * self._rotate(vector, into_eigenbasis=True)

    def noise(self, like: th.Tensor) -> th.Tensor:
        # Rounding can flip or mix eigenvectors. Drawn in theta's basis, the same seed still means the same step.
        return self._rotate(th.randn_like(like), into_eigenbasis=True)


class Norm(Protocol):
    """A ``Part`` that is built without arguments."""

    def coordinates(self, actor: Actor, estimate: Estimate, settings: Settings) -> Coordinates:
        """For one update."""


@dataclass
class EuclideanNorm(Part):
    """The paper's norm."""

    KIND = "euclidean"

    def coordinates(self, actor: Actor, estimate: Estimate, settings: Settings) -> Coordinates:
        return Coordinates()


@dataclass
class FisherNorm(Part):
    """
    ``W W^T`` is the inverse of the damped Fisher matrix, so ``|y|^2 / 2`` is of the order of the step's KL divergence.
    Linear and convolutional layers get a Kronecker-factored block (Martens and Grosse, 2015), and all other
    parameters a diagonal.

    :param factors: Averaged over updates at the gradient's rate: momentum holds directions that one batch's factors
        may take to be free, and a step along them wrecks the policy.
    """

    KIND = "fisher"

    factors: dict[str, th.Tensor] = field(default_factory=dict)

    def coordinates(self, actor: Actor, estimate: Estimate, settings: Settings) -> Coordinates:
        def average(name: str, factor: th.Tensor) -> th.Tensor:
            self.factors[name] = moving_average(self.factors.get(name), factor, settings.momentum)
            return self.factors[name]

        positions = th.arange(sum(actor.sizes), device=actor.policy.device).split(actor.sizes)
        remaining: dict[Any, th.Tensor] = {
            parameter: index.view_as(parameter) for parameter, index in zip(actor.parameters, positions, strict=True)
        }
        eigenvalues, blocks, states, damping = actor.vector(), [], estimate.states, estimate.damping
        log_prob, factors = _kronecker_factors(actor, states.sample_steps(states.chunk_size, settings.rng))
        for name, (layer, *pair) in factors.items():
            if layer.weight not in remaining:  # tied to an earlier layer's
                continue
            index = remaining.pop(layer.weight).flatten(1)
            if layer.bias in remaining:
                index = th.column_stack([index, remaining.pop(layer.bias)])
            (output_values, outputs), (input_values, inputs) = (
                _eigen(average(f"{name}/{side}", factor)) for side, factor in zip(("outputs", "inputs"), pair, strict=True)
            )
            of_outputs = 0.0 if damping.inputs and isinstance(layer, Rescaled) else damping.outputs * output_values.mean()
            eigenvalues[index] = th.outer(output_values + of_outputs, input_values + damping.inputs * input_values.mean())
            eigenvalues[index] += damping.overall * input_values.mean().clamp(min=1e-6)
            blocks.append(_KroneckerBlock(index, outputs, inputs))
        if (log_std := getattr(actor.policy, "log_std", None)) in remaining:
            eigenvalues[remaining.pop(log_std)] = LOG_STD_FISHER + damping.overall
        if remaining:
            index = actor.flatten(list(remaining.values()))
            eigenvalues[index] = average("diagonal", _diagonal(log_prob, list(remaining))) + damping.overall
        return _KroneckerCoordinates(blocks, eigenvalues.rsqrt())


NORMS: dict[str, type[Norm]] = {"euclidean": EuclideanNorm, "fisher": FisherNorm}


def _kronecker_factors(actor: Actor, sample: Batch) -> tuple[th.Tensor, dict[str, tuple[Any, th.Tensor, th.Tensor]]]:
    """Log-probabilities, and for each such layer the second moments of its outputs' scores and of its inputs."""
    trained = set(actor.parameters)
    layers: dict[Any, str] = {
        layer: name for name, layer in actor.policy.named_modules() if _is_factored(layer) and layer.weight in trained
    }
    calls: list[tuple[nn.Module, th.Tensor, th.Tensor]] = []

    def tap(layer: nn.Module, inputs: Any, output: th.Tensor) -> th.Tensor:
        # A zero added to the output receives its gradient, even if an in-place activation follows
        calls.append((layer, inputs[0].detach().clone(), th.zeros_like(output, requires_grad=True)))
        return output + calls[-1][2]

    hooks = [layer.register_forward_hook(tap, prepend=True) for layer in layers]
    try:
        log_prob = actor.log_prob(sample.obs, sample.actions, sample.masks)
    finally:
        for hook in hooks:
            hook.remove()
    taps = [call[2] for call in calls]
    scores = th.autograd.grad(log_prob.sum(), taps, retain_graph=True, allow_unused=True) if taps else ()
    factors = {}
    for layer, name in layers.items():
        used = [(call[1], score) for call, score in zip(calls, scores, strict=True) if call[0] is layer and score is not None]
        if used:
            inputs, outputs = (th.cat(rows) for rows in zip(*(_rows(layer, *pair) for pair in used), strict=True))
            if isinstance(layer, Rescaled):  # its tap came after the change of units
                outputs = outputs * scaling_of(actor.policy).action_radius
            if layer.bias in trained:
                inputs = nn.functional.pad(inputs, (0, 1), value=1.0)
            factors[name] = layer, _gram(outputs) / len(sample), _gram(inputs) / len(inputs)
    return log_prob, factors


def _is_factored(layer: Any) -> bool:
    if type(layer) is nn.Conv2d:
        return layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return plain_class(layer) is nn.Linear


def _rows(layer: nn.Module, inputs: th.Tensor, scores: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """A convolution is a linear layer on patches (Grosse and Martens, 2016). A few frames hold enough of those."""
    inputs, scores = full_precision(inputs), full_precision(scores)
    if isinstance(layer, nn.Conv2d):
        patches = nn.functional.unfold(inputs[:PATCH_FRAMES], layer.kernel_size, layer.dilation, layer.padding, layer.stride)  # type: ignore[arg-type]
        inputs, scores = patches.mT, scores.movedim(1, -1)
    return inputs.reshape(-1, inputs.shape[-1]), scores.reshape(-1, scores.shape[-1])


def _gram(rows: th.Tensor) -> th.Tensor:
    return rows.square().sum(0) if rows.shape[1] > MAX_FACTOR_SIZE + 1 else rows.T @ rows


def _eigen(factor: th.Tensor) -> tuple[th.Tensor, th.Tensor | None]:
    require_finite(factor, "The Fisher matrix")
    if factor.ndim == 1:
        return factor, None
    # Constant inputs give exactly zero rows, on which LAPACK's float32 iteration can fail
    jitter = 1e-6 * factor.diagonal().mean() * th.eye(len(factor), device=factor.device)
    values, vectors = th.linalg.eigh((factor + jitter).cpu())  # not every device has it
    return values.clamp(min=0).to(factor), vectors.to(factor)


def _diagonal(log_prob: th.Tensor, parameters: list[nn.Parameter]) -> th.Tensor:
    """The mean squared score, from sums with random signs. It is noisy, so it is pulled halfway to each tensor's mean."""
    totals = [th.zeros_like(parameter) for parameter in parameters]
    for _ in range(DIAGONAL_PROBES):
        signs = th.randn_like(log_prob).sign()
        scores = th.autograd.grad(log_prob, parameters, signs, retain_graph=True, allow_unused=True, materialize_grads=True)
        totals = [total + score.square() for total, score in zip(totals, scores, strict=True)]
    return Actor.flatten([(total + total.mean()) / 2 for total in totals]) / (DIAGONAL_PROBES * len(log_prob))
