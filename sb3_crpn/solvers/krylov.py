"""Orthonormal bases that grow one Hessian-vector product at a time."""

import math

import torch as th

from sb3_crpn.solvers.model import Operator, random_direction


class Subspace:
    """An orthonormal ``basis`` (k, n), its ``products`` with the Hessian, and the projected Hessian's eigenpairs."""

    def __init__(self, hessian: Operator, size: int):
        self.hessian = hessian
        self._rows = th.empty(2, 4, size, dtype=th.float64, device="cpu")
        self.basis, self.products = self._rows[:, :0]
        self._projected = self.vectors = th.empty(0, 0, dtype=th.float64, device="cpu")
        self.values = th.empty(0, dtype=th.float64, device="cpu")

    def __len__(self) -> int:
        return len(self.values)

    def new_part(self, vector: th.Tensor) -> th.Tensor:
        for _ in range(2):  # once is not enough in floating point
            vector = vector - (self.basis @ vector) @ self.basis
        return vector

    def add(self, vector: th.Tensor) -> bool:
        """Extend the basis towards ``vector``, unless it lies in the span already."""
        part, k = self.new_part(vector), len(self)
        if k == len(vector) or not part.norm() > 1e-14 * vector.norm():
            return False
        if k == self._rows.shape[1]:
            self._rows = th.cat([self._rows, th.empty_like(self._rows)], dim=1)
        self._rows[0, k] = part / part.norm()
        self._rows[1, k] = self.hessian(self._rows[0, k])
        self.basis, self.products = self._rows[:, : k + 1]
        self._projected = th.nn.functional.pad(self._projected, (0, 1, 0, 1))
        self._projected[k] = self.basis @ self.products[k]
        self.values, self.vectors = th.linalg.eigh(self._projected, UPLO="L")
        return True


class EigenProbe(Subspace):
    """The Lanczos process from a random start, which finds the ends of the spectrum whatever the gradient is."""

    def __init__(self, hessian: Operator, size: int):
        super().__init__(hessian, size)
        self._next: th.Tensor | None = None
        self._log_norms = 0.0
        self.exhausted = False

    def extend(self) -> None:
        size = self.basis.shape[1]
        self.add(random_direction(size) if self._next is None else self._next)
        self._next = self.new_part(self.products[-1])
        norm = float(self._next.norm())
        self.exhausted = len(self) == size or norm <= 1e-14 * float(self.values.abs().max())
        if not self.exhausted:
            self._log_norms += math.log(norm)

    def lowest_vector(self) -> th.Tensor:
        return self.vectors[:, 0] @ self.basis

    def rules_out(self, bound: float, risk: float) -> bool:
        """
        Whether no eigenvalue lies under ``bound``, with a chance of error under ``risk``.

        The Lanczos polynomial p has ``|p(H) start| = 1``. So an eigenvector under the bound could overlap the start by
        at most ``1 / |p(bound)|``, while a random start overlaps any direction by about ``1 / sqrt(n)``.
        """
        if len(self) == 0 or self.values[0] < bound:
            return False
        log_polynomial = float((self.values - bound).log().sum()) - self._log_norms
        return self.exhausted or log_polynomial >= math.log(math.sqrt(self.basis.shape[1]) / risk)
