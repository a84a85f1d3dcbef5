"""The action-value critic's optimizer."""

from collections.abc import Sequence
from typing import Any

import torch as th
from torch import nn

from sb3_crpn.policies.layers import MAX_FACTOR_SIZE

BETAS = (0.8, 0.98)
WEIGHT_DECAY = 0.01
FACTOR_DECAY = 0.95
FACTOR_EVERY = 4  # steps
BASIS_EVERY = 32

#: A matrix's left and right one, or None for a side that is not rotated
Sides = list[th.Tensor | None]


class Soap:
    """
    Adam, with each linear layer's gradient in the eigenbases of its two Gram matrices (Vyas et al., 2024). The critic
    gets few steps for each sample, and inputs as alike as a robot's sensors make plain Adam's steps slow.
    """

    def __init__(self, network: nn.Module):
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        layers = {each.weight for each in network.modules() if isinstance(each, nn.Linear) and each.out_features > 1}
        sizes = [parameter.numel() for parameter in self.parameters]
        # One vector for all parameters, since a call costs more than its arithmetic. It holds the gradient, then the update.
        self._work, self._first_moments, self._second_moments = (self.parameters[0].new_zeros(sum(sizes)) for _ in range(3))
        self._cut_work()
        self._matrices = [index for index, parameter in enumerate(self.parameters) if parameter in layers]
        self._others = [index for index, parameter in enumerate(self.parameters) if parameter not in layers]
        self._bases: list[Sides] = []
        for matrix in map(self.parameters.__getitem__, self._matrices):
            self._bases.append([th.eye(size).to(matrix) if size <= MAX_FACTOR_SIZE else None for size in matrix.shape])
        self._factors: list[Sides] = [[None if each is None else 0 * each for each in bases] for bases in self._bases]
        self._count = 0

    def _cut_work(self) -> None:
        pieces = self._work.split([parameter.numel() for parameter in self.parameters])
        self._pieces = [piece.view_as(each) for piece, each in zip(pieces, self.parameters, strict=True)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickling separates a tensor's views."""
        vars(self).update(state)
        self._cut_work()

    @th.no_grad()
    def step(self, gradients: Sequence[th.Tensor], rate: float) -> None:
        self._count += 1
        pieces = self._pieces
        for index, factors, bases in zip(self._matrices, self._factors, self._bases, strict=True):
            gradient = gradients[index]
            if self._count % FACTOR_EVERY == 0:
                for factor, side in zip(factors, (gradient, gradient.T), strict=True):
                    if factor is not None:
                        factor.addmm_(side, side.T, beta=FACTOR_DECAY)
            if self._count % BASIS_EVERY == 0:
                self._change_bases(index, factors, bases)
            _rotated(gradient, bases[0], bases[1], out=pieces[index])
        if self._others:
            th._foreach_copy_([pieces[index] for index in self._others], [gradients[index] for index in self._others])

        # Where an input is idle, the moments would decay to subnormal numbers, which are many times as slow
        self._first_moments.lerp_(self._work.add_(1e-18), 1 - BETAS[0])
        self._second_moments.lerp_(self._work.square_(), 1 - BETAS[1])
        th.add(self._second_moments, 1e-24, out=self._work).rsqrt_().mul_(self._first_moments)
        size = -rate * (1 - BETAS[1] ** self._count) ** 0.5 / (1 - BETAS[0] ** self._count)

        updates = list(pieces)
        for index, bases in zip(self._matrices, self._bases, strict=True):
            updates[index] = _rotated(pieces[index], *(None if basis is None else basis.T for basis in bases))
        th._foreach_mul_([self.parameters[index] for index in self._matrices], 1 - rate * WEIGHT_DECAY)
        th._foreach_add_(list(self.parameters), updates, alpha=size)

    def _change_bases(self, index: int, factors: Sides, bases: Sides) -> None:
        fresh = [None if factor is None else _eigenvectors(factor) for factor in factors]
        turns = [None if old is None or new is None else old.T @ new for old, new in zip(bases, fresh, strict=True)]
        start, like = sum(piece.numel() for piece in self._pieces[:index]), self._pieces[index]
        for moments, power in [(self._first_moments, 1), (self._second_moments, 2)]:
            own = moments[start : start + like.numel()].view_as(like)
            own.copy_(_rotated(own, *(None if turn is None else turn**power for turn in turns)))
        bases[:] = fresh

    def state_dict(self) -> dict[str, Any]:
        moments = dict(first_moments=self._first_moments, second_moments=self._second_moments)
        return moments | dict(factors=self._factors, bases=self._bases, count=self._count)

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        self._count = state["count"]
        if "bases" in state or self._count:
            self._first_moments.copy_(state["first_moments"])
            self._second_moments.copy_(state["second_moments"])
            self._factors, self._bases = (
                [[None if each is None else each.to(self._work, copy=True) for each in sides] for sides in state[name]]
                for name in ("factors", "bases")
            )


def _eigenvectors(factor: th.Tensor) -> th.Tensor:
    # Constant inputs give exactly zero rows, on which LAPACK's float32 iteration can fail
    scaled = factor.cpu() / (float(factor.diagonal().mean()) + 1e-30) + 1e-6 * th.eye(len(factor), device="cpu")
    return th.linalg.eigh(scaled)[1].to(factor).contiguous()


def _rotated(matrix: th.Tensor, left: th.Tensor | None, right: th.Tensor | None, out: th.Tensor | None = None) -> th.Tensor:
    """``left^T matrix right``."""
    matrix = matrix if right is None else matrix @ right
    if left is not None:
        return th.mm(left.T, matrix, out=out)
    return matrix if out is None else out.copy_(matrix)
