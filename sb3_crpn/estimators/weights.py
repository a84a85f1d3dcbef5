"""From rewards to the weight of each step in the gradient."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.policies.actor import evaluate
from sb3_crpn.policies.scaling import scaling_of
from sb3_crpn.rollouts.batch import Batch, discounted_sums, in_time_order, map_obs


@th.no_grad()
def complete_buffer(
    buffer: RolloutBuffer, policy: ActorCriticPolicy, unfinished: list[tuple[tuple[int, int], Any]], use_critic: bool
) -> None:
    """
    Fill in log-probabilities, values, generalized advantages and returns. A critic that is unused or not yet
    trained counts as zero, so that nothing is bootstrapped from it; without one, advantages are returns-to-go.

    :param unfinished: The place of each cut-off episode's last step, and the observation that followed it
    """

    def to_buffer(array: np.ndarray) -> np.ndarray:
        return array.reshape(buffer.n_envs, -1).T

    batch = Batch.from_buffer(buffer)
    buffer.log_probs[:] = to_buffer(
        th.cat([evaluate(policy, part.obs, part.actions) for part in batch.chunks()]).cpu().numpy()
    )
    rewards = buffer.rewards.astype(np.float64)
    if use_critic and scaling_of(policy).values.count:
        buffer.values[:] = to_buffer(th.cat([policy.predict_values(part.obs) for part in batch.chunks()]).cpu().numpy())
        if unfinished:
            places, following = zip(*unfinished, strict=True)
            obs, _ = policy.obs_to_tensor(map_obs(lambda *rows: np.stack(rows), *following))
            rewards[tuple(np.transpose(places))] += buffer.gamma * policy.predict_values(obs).cpu().numpy().ravel()
    values = in_time_order(buffer.values).astype(np.float64)
    surprises = in_time_order(rewards) - values
    surprises[:-1] += buffer.gamma * values[1:] * ~batch.starts[1:]
    advantages = discounted_sums(surprises, buffer.gamma * (buffer.gae_lambda if use_critic else 1), batch.starts, future=True)
    buffer.advantages[:], buffer.returns[:] = to_buffer(advantages), to_buffer(advantages + values)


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
