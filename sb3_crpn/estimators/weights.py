"""From rewards to the weight of each step in the gradient."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.policies.actor import evaluate
from sb3_crpn.policies.scaling import scaling_of
from sb3_crpn.rollouts.batch import Batch, discounted_sums, in_time_order, map_obs

#: The (row, column) in the buffer of each cut-off episode's last step, and the observation that followed it
Unfinished = Sequence[tuple[tuple[int, int], Any]]


@th.no_grad()
def complete_buffer(buffer: RolloutBuffer, policy: ActorCriticPolicy, unfinished: Unfinished, use_critic: bool) -> None:
    """Fill in log-probabilities, values, advantages and returns. Without a critic, advantages are returns-to-go."""

    def to_buffer(array: np.ndarray) -> np.ndarray:
        return array.reshape(buffer.n_envs, -1).T

    batch = Batch.from_buffer(buffer)
    buffer.log_probs[:] = to_buffer(
        th.cat([evaluate(policy, part.obs, part.actions) for part in batch.chunks()]).cpu().numpy()
    )
    values, from_critic = critic_terms(buffer, batch, policy, unfinished) if use_critic else np.zeros((2, len(batch)))
    rate = buffer.gamma * (buffer.gae_lambda if use_critic else 1)
    advantages = discounted_sums(in_time_order(buffer.rewards), rate, batch.starts, future=True) + from_critic
    buffer.values[:], buffer.advantages[:], buffer.returns[:] = map(to_buffer, (values, advantages, advantages + values))


@th.no_grad()
def critic_terms(
    buffer: RolloutBuffer, batch: Batch, policy: ActorCriticPolicy, unfinished: Unfinished
) -> tuple[np.ndarray, np.ndarray]:
    """
    The present critic's values, and what it adds to the generalized advantages, in time order.
    One that is not yet trained counts as zero, so that nothing is bootstrapped from it.
    """
    if not scaling_of(policy).values.count:
        return np.zeros(len(batch)), np.zeros(len(batch))
    values = th.cat([policy.predict_values(part.obs) for part in batch.chunks()]).cpu().double().numpy().ravel()
    following = np.append(values[1:] * ~batch.starts[1:], 0.0)
    if unfinished:
        places, cut_off = zip(*unfinished, strict=True)
        obs, _ = policy.obs_to_tensor(map_obs(lambda *rows: np.stack(rows), *cut_off))
        rows, columns = np.transpose(places)
        following[columns * buffer.buffer_size + rows] = policy.predict_values(obs).cpu().numpy().ravel()
    return values, discounted_sums(
        buffer.gamma * following - values, buffer.gamma * buffer.gae_lambda, batch.starts, future=True
    )


def standardize(batch: Batch, per_episode: bool) -> Batch:
    """Give the weights mean 0 and deviation 1, in each episode or overall. Equal weights become zeros."""
    groups = batch.episodes if per_episode else np.zeros(len(batch), dtype=int)

    def mean(values: np.ndarray) -> np.ndarray:
        return (np.bincount(groups, values) / np.bincount(groups))[groups]

    centered = batch.weights - mean(batch.weights)
    deviation = np.sqrt(mean(centered**2))
    constant = deviation <= 1e-6 * np.abs(mean(batch.weights))  # relative, so that the reward's unit does not matter
    return replace(batch, weights=centered / np.where(constant, np.inf, deviation))


def discount_from_start(batch: Batch, gamma: float, ages: np.ndarray) -> Batch:
    """Theorem 1's weights, ``sum_h gamma^h c_h``, from those discounted from their own step."""
    return replace(batch, weights=batch.weights * gamma**ages)
