"""Fitting the value function."""

from collections.abc import Callable

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel

from sb3_crpn.policies.actor import Actor, parameters_behind
from sb3_crpn.policies.scaling import scaling_of
from sb3_crpn.rollouts.batch import Batch, map_obs

SCALE_RATE = 0.1  # the targets' mean and deviation follow about the last ten batches


def critic_parameters(actor: Actor, sample: Batch) -> list[th.nn.Parameter]:
    """What the value depends on and the policy does not: a shared features extractor belongs to the actor."""
    taken = set(actor.parameters)
    return [p for p in parameters_behind(actor.policy.predict_values(sample.obs), actor.policy) if p not in taken]


def fit_critic(
    policy: ActorCriticPolicy, parameters: list[th.nn.Parameter], batch: Batch, returns: np.ndarray, epochs: int, size: int
) -> float:
    """Regress on ``returns`` in standardized units. Gives the last epoch's mean squared error, in those units."""
    targets, moments = th.as_tensor(returns, device=policy.device)[:, None], scaling_of(policy).values
    moments.update(targets[:, 0], SCALE_RATE)
    if not parameters or moments.std == 0:
        return 0.0
    values_at = _predictor(policy, parameters, batch)
    for _ in range(epochs):
        errors = []
        for index in th.randperm(len(batch), device=policy.device).tensor_split(-(-len(batch) // size)):
            values = values_at(index)
            errors.append((values.detach() - targets[index]) / moments.std)
            gradients = th.autograd.grad(values, parameters, errors[-1] / (moments.std * len(index) / 2), allow_unused=True)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = None if gradient is None else gradient.contiguous()
            policy.optimizer.step()
    policy.optimizer.zero_grad()
    return float(th.cat(errors).square().mean())


def _predictor(policy: ActorCriticPolicy, parameters: list[th.nn.Parameter], batch: Batch) -> Callable[[th.Tensor], th.Tensor]:
    """Values at some of the batch's steps. Features that the critic does not train are extracted only once."""
    extractor = policy.vf_features_extractor
    if type(policy).predict_values is not ActorCriticPolicy.predict_values or set(parameters) & set(extractor.parameters()):
        return lambda index: policy.predict_values(map_obs(lambda x: x[index], batch.obs)).reshape(-1, 1)
    with th.no_grad():
        features = th.cat([BaseModel.extract_features(policy, chunk.obs, extractor) for chunk in batch.chunks()])
    return lambda index: policy.value_net(policy.mlp_extractor.forward_critic(features[index]))
