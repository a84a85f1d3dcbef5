"""Sums and maxima within each choice, for arrays that are laid out as masks are."""

import numpy as np
import torch as th


class Choices:
    """
    Arrays are (..., logits), with one choice's values after another's, so no choice is padded to the widest.

    :ivar starts: Each choice's first logit
    :ivar owners: Each logit's choice
    """

    def __init__(self, sizes: list[int], device: th.device):
        self.starts = th.as_tensor(np.cumsum([0, *sizes[:-1]]), device=device)
        self.owners = th.as_tensor(np.repeat(np.arange(len(sizes)), sizes), device=device)

    def _reduced(self, array: th.Tensor, how: str) -> th.Tensor:
        """(..., choices)"""
        blank = array.new_zeros(*array.shape[:-1], len(self.starts))
        return blank.scatter_reduce_(-1, self.owners.expand_as(array), array, how, include_self=False)

    def total(self, array: th.Tensor) -> th.Tensor:
        """At each logit, the sum over its choice."""
        return self._reduced(array, "sum").gather(-1, self.owners.expand_as(array))

    def maximum(self, array: th.Tensor) -> th.Tensor:
        return self._reduced(array, "amax").gather(-1, self.owners.expand_as(array))

    def centered(self, array: th.Tensor, probs: th.Tensor) -> th.Tensor:
        """Less its expectation within each choice."""
        return array - self.total(probs * array)

    def one_hot(self, picks: th.Tensor) -> th.Tensor:
        """From (n, choices)."""
        return th.zeros(len(picks), len(self.owners), device=picks.device).scatter_(1, self.starts + picks, 1.0)

    def draw(self, log_probs: th.Tensor, rng: np.random.Generator) -> th.Tensor:
        """(n, choices)"""
        return self.best(log_probs + th.from_numpy(rng.gumbel(size=log_probs.shape).astype(np.float32)).to(log_probs))

    def best(self, scores: th.Tensor) -> th.Tensor:
        """Each choice's value with the highest score, and of equal ones the first: (n, choices)."""
        logits = th.arange(len(self.owners), device=scores.device)
        return self._reduced(th.where(scores == self.maximum(scores), logits, len(logits)), "amin") - self.starts
