"""Smaller steps when the gradient is mostly noise."""

import math

import torch as th

from sb3_crpn.geometry import EuclideanNorm
from sb3_crpn.memory import Memory

GAIN = 0.5
WANTED_COSINE = 0.04  # above zero, since a step that is best for the next update alone leaves too much noise behind
SLOWEST = 0.1
PEAK_DECAY = 0.99
MAX_CAUTION = 30.0


def adapt_pace(gradient: th.Tensor, norm: EuclideanNorm, memory: Memory) -> float:
    """
    The share of ``target_kl`` to use. It rises while a fresh gradient still points along the last step,
    and falls once the two are unrelated: steps of that size then mostly add noise.
    """
    pace, last = memory.number("pace", default=1.0), memory.recall("direction", default=th.zeros_like(gradient))
    if last.any() and (length := float(norm.to_gradient(gradient).norm())):
        cosine = min(max(-float(gradient @ last) / length, -1.0), 1.0)
        pace = min(max(pace * math.exp(GAIN * (cosine - WANTED_COSINE)), SLOWEST), 1.0)
    memory.keep_number("pace", pace)
    return pace


def remember_step(step: th.Tensor, length: float, memory: Memory) -> None:
    """``length`` is the step's, in the norm of the cubic term."""
    memory.entries["direction"] = step / (length or 1.0)


def caution(spread: float, memory: Memory) -> float:
    """
    A factor for alpha's floor: how far the advantages' ``spread`` has fallen below half its recent peak. Once a task
    is solved they are only the critic's errors, which standardizing would blow up into full-size steps.
    """
    peak = max(spread, PEAK_DECAY * memory.number("spread", default=0.0))
    memory.keep_number("spread", peak)
    return min(max(peak / (2 * spread), 1.0), MAX_CAUTION) if spread else 1.0
