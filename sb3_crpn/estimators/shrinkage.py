"""How much of a sampled Hessian is signal."""

from collections.abc import Sequence

import torch as th

from sb3_crpn.memory import Memory
from sb3_crpn.solvers.model import Operator

DECAY = 0.97


def hessian_trust(halves: Sequence[Operator], share: float, heading: th.Tensor, noise: th.Tensor, memory: Memory) -> float:
    """
    The factor in [0, 1] that brings the sampled Hessian closest to the true one: signal over signal plus noise.
    The noise of independent halves is uncorrelated, so the inner product of their products measures the signal.

    It probes along ``heading``, where the step will go, and along random ``noise``, since at a saddle the gradient
    says nothing. Both sums are averaged over recent updates.

    :param halves: The two halves' contributions, which add up to the Hessian
    :param share: The first half's share of the sample
    :param heading: The gradient of earlier batches. This batch's would share noise with both halves, and feign signal.
    """
    if len(halves) < 2:
        return 0.0
    sums = th.zeros(2, dtype=th.float64)
    for probe in (heading, noise):
        first, second = (half(th.nn.functional.normalize(probe, dim=0, eps=1e-30)).cpu().double() for half in halves)
        sums += th.stack([first @ second / (share * (1 - share)), (first + second).square().sum()])
    memory.entries.setdefault("trust", th.zeros_like(sums))  # from zero, so that the first batch counts like any other
    signal, total = memory.average("trust", sums, DECAY).tolist()
    return min(max(signal / total, 0.0), 1.0) if total else 0.0
