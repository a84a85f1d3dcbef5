"""Fitting the value function."""

from collections.abc import Callable

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel

from sb3_crpn.policies.actor import Actor, parameters_behind
from sb3_crpn.policies.scaling import scaling_of
from sb3_crpn.rollouts.batch import Batch, discounted_sums, in_time_order, map_obs

SCALE_RATE = 0.1  # the targets' mean and deviation follow about the last ten batches


def critic_parameters(actor: Actor, sample: Batch) -> list[th.nn.Parameter]:
    """What the value depends on and the policy does not: a shared features extractor belongs to the actor."""
    taken = set(actor.parameters)
    return [p for p in parameters_behind(actor.policy.predict_values(sample.obs), actor.policy) if p not in taken]


def critic_targets(buffer: RolloutBuffer, starts: np.ndarray) -> np.ndarray:
    """
    TD(lambda) returns in time order, with a lambda halfway from the buffer's to 1. The critic averages noise over
    many batches, so it can afford less bias than the policy's step, and news of rewards then reaches it sooner.
    """
    returns, critic_lambda = in_time_order(buffer.returns), (1 + buffer.gae_lambda) / 2
    later = discounted_sums(returns - in_time_order(buffer.values), buffer.gamma * critic_lambda, starts, future=True)
    following = np.append(later[1:] * ~starts[1:], 0.0)
    return (returns + buffer.gamma * (critic_lambda - buffer.gae_lambda) * following).astype(returns.dtype)


def fit_critic(
    policy: ActorCriticPolicy, parameters: list[th.nn.Parameter], batch: Batch, returns: np.ndarray, epochs: int, size: int
) -> float:
    """
    Regress on ``returns`` in standardized units. Gives the last epoch's mean squared error, in those units.
    The learning rate falls linearly over the epochs, so that the last minibatches leave little of their noise behind.
    """
    targets, moments = th.as_tensor(returns, device=policy.device)[:, None], scaling_of(policy).values
    moments.update(targets[:, 0], SCALE_RATE)
    if not parameters or moments.std == 0:
        return 0.0
    values_at = _predictor(policy, parameters, batch)
    groups = policy.optimizer.param_groups
    rates = [group["lr"] for group in groups]
    for epoch in range(epochs):
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate * (1 - epoch / epochs)
        errors = []
        for index in th.randperm(len(batch), device=policy.device).tensor_split(-(-len(batch) // size)):
            values = values_at(index)
            errors.append((values.detach() - targets[index]) / moments.std)
            gradients = th.autograd.grad(values, parameters, errors[-1] / (moments.std * len(index) / 2), allow_unused=True)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = None if gradient is None else gradient.contiguous()
            policy.optimizer.step()
    policy.optimizer.zero_grad()
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate
    return float(th.cat(errors).square().mean())


def _predictor(policy: ActorCriticPolicy, parameters: list[th.nn.Parameter], batch: Batch) -> Callable[[th.Tensor], th.Tensor]:
    """Values at some of the batch's steps. Features that the critic does not train are extracted only once."""
    extractor = policy.vf_features_extractor
    if type(policy).predict_values is not ActorCriticPolicy.predict_values or set(parameters) & set(extractor.parameters()):
        return lambda index: policy.predict_values(map_obs(lambda x: x[index], batch.obs)).reshape(-1, 1)
    with th.no_grad():
        features = th.cat([BaseModel.extract_features(policy, chunk.obs, extractor) for chunk in batch.chunks()])
    return lambda index: policy.value_net(policy.mlp_extractor.forward_critic(features[index]))
