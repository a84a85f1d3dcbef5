"""The action-value critic's optimizer."""

from typing import Any

import torch as th
from torch import nn

BETAS = (0.9, 0.99)
WEIGHT_DECAY = 0.01
FACTOR_DECAY = 0.95
FACTOR_EVERY = 8  # steps
BASIS_EVERY = 128
MAX_FACTOR_SIZE = 512  # a wider side is not rotated


class Soap:
    """
    Adam, with each weight matrix's gradient in the eigenbases of its two Gram matrices (Vyas et al., 2024). The critic
    gets few steps for each sample, and inputs as alike as a robot's sensors make plain Adam's steps slow.
    """

    def __init__(self, network: nn.Module):
        self._matrices = [parameter for parameter in network.parameters() if parameter.ndim == 2 and len(parameter) > 1]
        self._others = [parameter for parameter in network.parameters() if parameter not in set(self._matrices)]
        self._updates = [th.zeros_like(matrix) for matrix in self._matrices]  # what Adam moves in each matrix's stead
        self._adam = th.optim.Adam([*self._updates, *self._others], betas=BETAS, eps=1e-12, fused=True)
        self.parameters = [*self._matrices, *self._others]
        sides = [[size for size in matrix.shape if size <= MAX_FACTOR_SIZE] for matrix in self._matrices]
        self._bases = [[th.eye(size).to(self.parameters[0]) for size in sizes] for sizes in sides]
        self._factors = [[th.zeros_like(basis) for basis in bases] for bases in self._bases]
        self._count = 0

    @th.no_grad()
    def step(self, gradients: tuple[th.Tensor, ...], rate: float) -> None:
        self._count += 1
        young = self._count <= BASIS_EVERY
        for update, gradient, factors, bases in zip(self._updates, gradients, self._factors, self._bases, strict=False):
            if young or self._count % FACTOR_EVERY == 0:
                for factor, side in zip(factors, (gradient, gradient.T), strict=False):
                    factor.addmm_(side, side.T, beta=FACTOR_DECAY)
            if self._count % (BASIS_EVERY // 8 if young else BASIS_EVERY) == 0:
                self._change_bases(self._adam.state[update], factors, bases)
            update.grad = _product(gradient, bases[0].T, *bases[1:])
            update.zero_()
        for parameter, gradient in zip(self._others, gradients[len(self._matrices) :], strict=True):
            parameter.grad = gradient.contiguous()
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        for matrix, update, (left, *right) in zip(self._matrices, self._updates, self._bases, strict=True):
            matrix.addmm_(left, update @ right[0].T if right else update, beta=1 - rate * WEIGHT_DECAY)

    @staticmethod
    def _change_bases(moments: dict[str, th.Tensor], factors: list[th.Tensor], bases: list[th.Tensor]) -> None:
        # Constant inputs give exactly zero rows, on which LAPACK's float32 iteration can fail
        scaled = [factor / (factor.diagonal().mean() + 1e-30) + 1e-6 * th.eye(len(factor)).to(factor) for factor in factors]
        fresh = [th.linalg.eigh(factor.cpu())[1].to(factor).contiguous() for factor in scaled]
        left, *right = (old.T @ new for old, new in zip(bases, fresh, strict=True))
        moments["exp_avg"] = _product(moments["exp_avg"], left.T, *right)
        moments["exp_avg_sq"] = _product(moments["exp_avg_sq"], left.T.square(), *map(th.square, right))
        bases[:] = fresh

    def state_dict(self) -> dict[str, Any]:
        return dict(adam=self._adam.state_dict()["state"], factors=self._factors, bases=self._bases, count=self._count)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(self._adam.state_dict() | dict(state=state["adam"]))
        self._factors, self._bases = (
            [[each.to(self.parameters[0], copy=True) for each in pair] for pair in state[name]]
            for name in ("factors", "bases")
        )
        self._count = state["count"]


def _product(matrix: th.Tensor, left: th.Tensor, right: th.Tensor | None = None) -> th.Tensor:
    return left @ (matrix if right is None else matrix @ right)
