"""The score-function estimator: derivatives from a weight for each step."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch as th

from sb3_crpn.critics.base import Data, Signal
from sb3_crpn.estimators import derivatives
from sb3_crpn.estimators.base import Accuracy, Damping, Estimate, sampling_error
from sb3_crpn.parts import Settings
from sb3_crpn.policies.actor import Actor
from sb3_crpn.rollouts.batch import Batch
from sb3_crpn.solvers.model import Operator

DAMPING = Damping(overall=0.6, outputs=1.5)
TOLERANCE = 1e-2  # far below the gradient's sampling error, and within reach of float32 products
MAX_PRODUCTS, MAX_COSTLY_PRODUCTS = 100, 3


def estimate(actor: Actor, signal: Signal, data: Data, settings: Settings) -> Estimate:
    def size(batch: Batch) -> int:
        """What sums are divided by: episodes, as in the paper, or steps if the weights have lost their unit."""
        return len(batch) if settings.normalize_advantage is True else batch.n_episodes

    rollout = data.rollout
    assert rollout is not None
    batch, quota = signal.steps, rollout.quota
    if settings.normalize_advantage:
        batch = standardize(batch, per_episode=settings.normalize_advantage == "episode")
    if settings.discount_from_start:  # Theorem 1's weights, sum_h gamma^h c_h, from those discounted from their own step
        batch = replace(batch, weights=batch.weights * settings.gamma**rollout.ages)
    for_gradient = for_hessian = batch
    if quota.n_episodes and quota.n_hessian_episodes:
        for_gradient, for_hessian = map(batch.sample_episodes, (quota.n_episodes, quota.n_hessian_episodes))

    causal = partial(derivatives.causal_coefficients, trace=settings.hessian_trace)
    coefficients = derivatives.paper_coefficients if settings.hessian == "paper" else causal
    parts = [] if settings.hessian is None else for_hessian.halves() if settings.shrink_hessian else [for_hessian]
    sums = [derivatives.SampledHessian(actor, part, coefficients) for part in parts]
    halves = for_gradient.halves()
    shared = [each.gradient() for each in sums] if for_hessian is for_gradient else []
    terms = shared or [derivatives.policy_gradient(actor, half) for half in halves]
    total = th.stack(terms).sum(0)
    if len(terms) < len(halves):
        terms = [first := derivatives.policy_gradient(actor, halves[0]), total - first]
    error = sampling_error([term / size(for_gradient) for term in terms], len(halves[0]) / len(for_gradient))
    if settings.ent_coef:
        total = total - settings.ent_coef * derivatives.entropy_gradient(actor, for_gradient)
    share = size(parts[0]) / sum(map(size, parts)) if parts else 1.0
    return Estimate(
        total / size(for_gradient),
        batch,
        partial(_mean, sums, size(for_hessian)) if sums else None,
        [partial(_mean, [each], size(for_hessian)) for each in sums],
        share,
        DAMPING,
        Accuracy(TOLERANCE, MAX_COSTLY_PRODUCTS if settings.costly_products else MAX_PRODUCTS),
        error,
    )


def _mean(terms: Sequence[Operator], divisor: int, vector: th.Tensor) -> th.Tensor:
    return th.stack([term(vector) for term in terms]).sum(0) / divisor


def standardize(batch: Batch, per_episode: bool) -> Batch:
    """Give the weights mean 0 and deviation 1, in each episode or overall. Equal weights become zeros."""
    groups = batch.episodes if per_episode else np.zeros(len(batch), dtype=int)

    def mean(values: np.ndarray) -> np.ndarray:
        return (np.bincount(groups, values) / np.bincount(groups))[groups]

    centered = batch.weights - mean(batch.weights)
    deviation = np.sqrt(mean(centered**2))
    constant = deviation <= 1e-6 * np.abs(mean(batch.weights))  # relative, so that the reward's unit does not matter
    return replace(batch, weights=centered / np.where(constant, np.inf, deviation))
