"""The value critic: generalized advantages from the policy's own value network."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import explained_variance, update_learning_rate
from torch import nn

from sb3_crpn.critics.base import CriticFit, MonteCarloCritic, Signal
from sb3_crpn.parts import Settings
from sb3_crpn.policies.actor import Actor, parameters_behind
from sb3_crpn.policies.layers import last_linear
from sb3_crpn.policies.moments import Moments
from sb3_crpn.policies.scaling import is_untrained, scaling_of
from sb3_crpn.rollouts.batch import Batch, discounted_sums, in_chunks, in_time_order, map_obs
from sb3_crpn.rollouts.rollout import Buffer, CutOffs, Rollout
from sb3_crpn.solvers.model import NumericalError

SCALE_RATE = 0.1  # the targets' mean and deviation follow about the last ten batches


@dataclass
class ValueCritic(MonteCarloCritic):
    """Its network, optimizer and scale are the policy's, and are saved with that."""

    def _advantages(self, buffer: Buffer, policy: ActorCriticPolicy, now: Settings) -> tuple[np.ndarray, np.ndarray]:
        values = in_time_order(predicted_values(policy, buffer.as_stored().obs).reshape(buffer.values.shape))
        rewards, starts = buffer.in_time_order("rewards"), buffer.starts()
        rewards = self.ceiling.after(rewards).clip(rewards)
        from_rewards = discounted_sums(rewards, now.gamma * now.gae_lambda, starts, future=True)
        return values, from_rewards + _critic_terms(policy, values, starts, buffer.cut_offs(), now)

    def assess(self, rollout: Rollout, actor: Actor, now: Settings) -> Signal:
        self.ceiling = self.ceiling.after(rollout.rewards)
        policy, steps = actor.policy, rollout.steps
        before = _critic_terms(policy, rollout.values.astype(float), steps.starts, rollout.cut_offs, now)
        targets = critic_targets(rollout, now.gamma, now.gae_lambda)
        loss = fit_values(actor, steps, targets, now.learning_rate, now.n_critic_updates, now.batch_size)
        after = _critic_terms(policy, predicted_values(policy, steps.obs), steps.starts, rollout.cut_offs, now)
        fit = CriticFit(now.learning_rate, loss, explained_variance(rollout.values.astype(float), targets.astype(float)))
        # The old critic has not seen this batch's states, and the new one has fitted some of its noise: use their mean
        return Signal(replace(steps, weights=steps.weights - (after - before) / 2), float(steps.weights.std()), fit)


def _knows_nothing(policy: ActorCriticPolicy) -> bool:
    return not scaling_of(policy).values.count and is_untrained(policy, "value_net")


@th.no_grad()
def predicted_values(policy: ActorCriticPolicy, obs: PyTorchObs) -> np.ndarray:
    """A network that is not yet trained counts as zero, so that nothing is bootstrapped from it."""
    values = [policy.predict_values(chunk).cpu().double().numpy().ravel() for chunk in in_chunks(obs)]
    return np.concatenate([np.zeros(0), *values]) * (not _knows_nothing(policy))


def _critic_terms(
    policy: ActorCriticPolicy, values: np.ndarray, starts: np.ndarray, cut_offs: CutOffs, now: Settings
) -> np.ndarray:
    """What the critic adds to the generalized advantages."""
    following = np.append(values[1:] * ~starts[1:], 0.0)
    following[cut_offs.places] = predicted_values(policy, cut_offs.obs)
    return discounted_sums(now.gamma * following - values, now.gamma * now.gae_lambda, starts, future=True)


def critic_targets(rollout: Rollout, gamma: float, gae_lambda: float) -> np.ndarray:
    """
    TD(lambda) returns, with a lambda halfway from the advantages' to 1. The critic averages noise over
    many batches, so it can afford less bias than the policy's step, and news of rewards then reaches it sooner.
    """
    returns, starts, critic_lambda = rollout.returns, rollout.steps.starts, (1 + gae_lambda) / 2
    later = discounted_sums(returns - rollout.values, gamma * critic_lambda, starts, future=True)
    following = np.append(later[1:] * ~starts[1:], 0.0)
    return (returns + gamma * (critic_lambda - gae_lambda) * following).astype(returns.dtype)


@th.no_grad()
def rescale_head(head: nn.Linear, moments: Moments, targets: th.Tensor) -> None:
    """Move the output's scale towards that of ``targets``, and leave the predictions as they were (PopArt)."""
    count, mean, std = (buffer.clone() for buffer in (moments.count, moments.mean, moments.std))
    moments.update(targets, SCALE_RATE)
    if moments.std > 0:
        head.weight *= std / moments.std
        head.bias.copy_((std * head.bias + mean - moments.mean) / moments.std)
    elif std > 0:  # constant targets have no scale
        moments.load_state_dict(dict(count=count, mean=mean, std=std))


def fit_values(actor: Actor, batch: Batch, returns: np.ndarray, rate: float, epochs: int, size: int) -> float:
    """
    Regress the policy's value network on ``returns``. Gives the last epoch's mean squared error, in standardized units.
    The learning rate falls linearly over the epochs, so that the last minibatches leave little of their noise behind.
    """
    policy = actor.policy
    # What the value depends on and the policy does not: a shared features extractor belongs to the actor
    behind, taken = parameters_behind(policy.predict_values(batch[:2].obs), policy), set(actor.parameters)
    parameters = [parameter for parameter in behind if parameter not in taken]
    targets, moments = th.as_tensor(returns, device=policy.device)[:, None], scaling_of(policy).values
    head = last_linear(policy.value_net)
    if _knows_nothing(policy) or moments.std == 0:
        moments.update(targets[:, 0], SCALE_RATE)
    elif head is not None and {head.weight, head.bias} <= set(parameters):
        rescale_head(head, moments, targets[:, 0])
    if not parameters or moments.std == 0:
        return 0.0
    values_at = _predictor(policy, parameters, batch)
    policy.zero_grad()  # or the optimizer would also apply whatever gradients the user's own training left behind
    for epoch in range(epochs):
        update_learning_rate(policy.optimizer, rate * (1 - epoch / epochs))
        errors = []
        for index in th.randperm(len(batch), device=policy.device).tensor_split(-(-len(batch) // size)):
            values = values_at(index)
            errors.append((values.detach() - targets[index]) / moments.std)
            gradients = th.autograd.grad(values, parameters, errors[-1] / (moments.std * len(index) / 2), allow_unused=True)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = None if gradient is None else gradient.contiguous()
            policy.optimizer.step()
    policy.zero_grad()
    update_learning_rate(policy.optimizer, rate)  # the user may train with this optimizer too
    loss = float(th.cat(errors).square().mean())
    if not math.isfinite(loss):
        raise NumericalError("the critic's loss is not finite")
    return loss


def _predictor(policy: ActorCriticPolicy, parameters: list[nn.Parameter], batch: Batch) -> Callable[[th.Tensor], th.Tensor]:
    """Values at some of the batch's steps. Features that the critic does not train are extracted only once."""
    extractor = policy.vf_features_extractor
    if type(policy).predict_values is not ActorCriticPolicy.predict_values or set(parameters) & set(extractor.parameters()):
        return lambda index: policy.predict_values(map_obs(lambda x: x[index], batch.obs)).reshape(-1, 1)
    with th.no_grad():
        features = th.cat([BaseModel.extract_features(policy, chunk, extractor) for chunk in in_chunks(batch.obs)])
    return lambda index: policy.value_net(policy.mlp_extractor.forward_critic(features[index]))
