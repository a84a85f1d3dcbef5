"""Fitting the value function."""

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.policies.actor import Actor, parameters_behind
from sb3_crpn.policies.scaling import scaling_of
from sb3_crpn.rollouts.batch import Batch, map_obs

SCALE_RATE = 0.1  # the targets' mean and deviation follow about the last ten batches


def critic_parameters(actor: Actor, sample: Batch) -> list[th.nn.Parameter]:
    """What the value depends on and the policy does not: a shared features extractor belongs to the actor."""
    taken = set(actor.parameters)
    return [p for p in parameters_behind(actor.policy.predict_values(sample.obs), actor.policy) if p not in taken]


def fit_critic(
    policy: ActorCriticPolicy,
    parameters: list[th.nn.Parameter],
    batch: Batch,
    returns: np.ndarray,
    epochs: int,
    batch_size: int,
) -> float:
    """Regress on ``returns`` in standardized units. Gives the last epoch's mean squared error, in those units."""
    targets, moments = th.as_tensor(returns, device=policy.device), scaling_of(policy).values
    moments.update(targets, SCALE_RATE)
    if not parameters or moments.std == 0:
        return 0.0
    for _ in range(epochs):
        losses = []
        for index in th.randperm(len(batch), device=policy.device).tensor_split(-(-len(batch) // batch_size)):
            values = policy.predict_values(map_obs(lambda x, index=index: x[index], batch.obs)).flatten()
            loss = ((values - targets[index]) / moments.std).square().mean()
            for parameter, gradient in zip(parameters, th.autograd.grad(loss, parameters, allow_unused=True), strict=True):
                parameter.grad = gradient
            policy.optimizer.step()
            losses.append(loss.detach())
    policy.optimizer.zero_grad()
    return float(th.stack(losses).mean())
