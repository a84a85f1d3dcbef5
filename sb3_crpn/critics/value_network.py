"""The policy's own value network: reading it, advantages from it, and fitting it."""

import math
from collections.abc import Callable

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import update_learning_rate
from torch import nn

from sb3_crpn.critics.outliers import RewardLimit
from sb3_crpn.parts import Settings
from sb3_crpn.policies import MlpPolicy
from sb3_crpn.policies.actor import Actor, parameters_behind, portable_kernels
from sb3_crpn.policies.layers import last_linear
from sb3_crpn.policies.moments import Moments
from sb3_crpn.policies.scaling import is_untrained, scaling_of
from sb3_crpn.rollouts.batch import discounted_sums, in_chunks, in_time_order, map_obs, to_tensor
from sb3_crpn.rollouts.rollout import Buffer, CutOffs
from sb3_crpn.solvers.model import NumericalError

SCALE_RATE = 0.1  # the targets' mean and deviation follow about the last ten batches
MAX_KEPT_FEATURES = 2**26


def generalized_advantages(
    buffer: Buffer, policy: ActorCriticPolicy, reward_limit: RewardLimit, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Values and advantages, in time order."""
    values = in_time_order(predicted_values(policy, buffer.as_stored().obs).reshape(buffer.values.shape))
    rewards, starts = buffer.in_time_order("rewards"), buffer.starts()
    from_rewards = discounted_sums(
        reward_limit.after(rewards).clip(rewards), settings.gamma * settings.gae_lambda, starts, future=True
    )
    return values, from_rewards + critic_terms(policy, values, starts, buffer.cut_offs(), settings)


def _knows_nothing(policy: ActorCriticPolicy) -> bool:
    return not scaling_of(policy).values.count and is_untrained(policy, "value_net")


@th.no_grad()
def predicted_values(policy: ActorCriticPolicy, obs: PyTorchObs) -> np.ndarray:
    """A network that is not yet trained counts as zero, so that nothing is bootstrapped from it."""
    values = [
        policy.predict_values(chunk).cpu().double().numpy().ravel() for chunk in in_chunks(obs, policy.observation_space)
    ]
    return np.concatenate([np.zeros(0), *values]) * (not _knows_nothing(policy))


def critic_terms(
    policy: ActorCriticPolicy, values: np.ndarray, starts: np.ndarray, cut_offs: CutOffs, settings: Settings
) -> np.ndarray:
    """What the critic adds to the generalized advantages."""
    following = np.append(values[1:] * ~starts[1:], 0.0)
    following[cut_offs.places] = predicted_values(policy, cut_offs.obs)
    return discounted_sums(settings.gamma * following - values, settings.gamma * settings.gae_lambda, starts, future=True)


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


def fit_values(actor: Actor, obs: PyTorchObs, returns: np.ndarray, rate: float, epochs: int, size: int) -> float:
    """
    Regress the policy's value network on ``returns``. Gives the last epoch's mean squared error, in standardized units.
    The learning rate falls linearly over the epochs, so that the last minibatches leave little of their noise behind.
    """
    policy = actor.policy
    # What the value depends on and the policy does not: a shared features extractor belongs to the actor
    with portable_kernels(policy):
        behind, taken = parameters_behind(policy.predict_values(map_obs(lambda x: x[:2], obs)), policy), set(actor.parameters)
    parameters = [parameter for parameter in behind if parameter not in taken]
    targets, moments = to_tensor(returns, policy.device)[:, None], scaling_of(policy).values
    head = last_linear(policy.value_net)
    if _knows_nothing(policy) or moments.std == 0:
        moments.update(targets[:, 0], SCALE_RATE)
    elif head is not None and {head.weight, head.bias} <= set(parameters):
        rescale_head(head, moments, targets[:, 0])
    if not parameters or moments.std == 0:
        return 0.0
    values_at = _predictor(policy, parameters, obs, len(returns))
    policy.zero_grad()  # or the optimizer would also apply whatever gradients the user's own training left behind
    for epoch in range(epochs):
        update_learning_rate(policy.optimizer, rate * (1 - epoch / epochs))
        errors = []
        for index in th.randperm(len(returns), device=policy.device).tensor_split(-(-len(returns) // size)):
            with portable_kernels(policy):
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


def _predictor(
    policy: ActorCriticPolicy, parameters: list[nn.Parameter], obs: PyTorchObs, count: int
) -> Callable[[th.Tensor], th.Tensor]:
    """Values at some of the ``count`` observations. Features that the critic does not train are extracted only once."""
    extractor = policy.vf_features_extractor
    custom = type(policy).predict_values not in (ActorCriticPolicy.predict_values, MlpPolicy.predict_values)
    if custom or set(parameters) & set(extractor.parameters()) or count * int(policy.features_dim) > MAX_KEPT_FEATURES:
        return lambda index: policy.predict_values(map_obs(lambda x: x[index], obs)).reshape(-1, 1)
    with th.no_grad():
        features = th.cat(
            [BaseModel.extract_features(policy, chunk, extractor) for chunk in in_chunks(obs, policy.observation_space)]
        )
    return lambda index: policy.value_net(policy.mlp_extractor.forward_critic(features[index]))
