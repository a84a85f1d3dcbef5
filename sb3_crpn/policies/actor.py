"""The part of a policy that chooses actions, as a function of one parameter vector."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from sb3_crpn.patching import Shared, overriding
from sb3_crpn.policies.distributions import as_evaluated, distribution_of, evaluate, shows_distribution
from sb3_crpn.policies.memory import memory_in


def uncompiled(policy: Any) -> ActorCriticPolicy:
    """The policy inside ``torch.compile``'s wrapper, if there is one. Compiled graphs have no second derivative."""
    return getattr(policy, "_orig_mod", policy)


def parameters_behind(output: th.Tensor, policy: nn.Module) -> list[nn.Parameter]:
    """The trainable parameters on which ``output`` depends."""
    trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    if not output.requires_grad:
        return []
    gradients = th.autograd.grad(output.sum(), trainable, allow_unused=True)
    return [parameter for parameter, gradient in zip(trainable, gradients, strict=True) if gradient is not None]


@contextmanager
def substituting(weights: Mapping[nn.Parameter, th.Tensor]) -> Iterator[None]:
    """Let some parameters have other values for a while, without disturbing the graphs that were built on their own."""
    saved = {parameter: parameter.data for parameter in weights}
    try:
        for parameter, data in weights.items():
            parameter.data = data
        yield
    finally:
        for parameter, data in saved.items():
            parameter.data = data


@contextmanager
def _no_cudnn() -> Iterator[None]:
    enabled, th.backends.cudnn.enabled = th.backends.cudnn.enabled, False
    try:
        yield
    finally:
        th.backends.cudnn.enabled = enabled


_MATH_ATTENTION, _NO_CUDNN = Shared(partial(sdpa_kernel, SDPBackend.MATH)), Shared(_no_cudnn)


@contextmanager
def portable_kernels(network: nn.Module) -> Iterator[None]:
    """Avoid fused attention and cuDNN's recurrent layers: they have no second derivative, and cuDNN's none in evaluation."""
    recurrent = th.cuda.is_initialized() and any(isinstance(module, nn.RNNBase) for module in network.modules())
    with _MATH_ATTENTION, _NO_CUDNN if recurrent else nullcontext():
        yield


def _trainable_ids(policy: nn.Module) -> list[int]:
    return [id(parameter) for parameter in policy.parameters() if parameter.requires_grad]


class Actor:
    """
    The paper's theta: the trainable parameters that the log-probability depends on, whatever their names.

    :param obs: Some observations, and ``actions`` taken on them, from which to find those parameters
    """

    def __init__(self, policy: ActorCriticPolicy, obs: PyTorchObs, actions: th.Tensor):
        self.policy = policy
        with th.enable_grad():
            self.parameters = parameters_behind(self.log_prob(obs, actions), policy)
        if not self.parameters:
            raise ValueError("The policy has no trainable actor parameter. Set requires_grad=True on at least one.")
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self.shows_distribution = shows_distribution(policy, obs, actions)
        self._trainable = _trainable_ids(policy)

    @classmethod
    def of(cls, policy: ActorCriticPolicy) -> "Actor":
        """For when no observation is at hand. The features extractor is left out, since a made-up one could break it."""
        policy = uncompiled(policy)
        policy.set_training_mode(False)
        obs, _ = policy.obs_to_tensor(copy.deepcopy(policy.observation_space).sample())
        features = th.linspace(-1, 1, int(policy.features_dim), device=policy.device)[None]  # at zero, new networks all agree
        with ExitStack() as stack:
            for extractor in {policy.pi_features_extractor, policy.vf_features_extractor}:
                stack.enter_context(overriding(extractor, "forward", lambda _: features))
            with th.no_grad():
                actions = policy(obs, deterministic=True)[0]
            return cls(policy, obs, as_evaluated(actions))

    @classmethod
    def at(cls, policy: ActorCriticPolicy, observations: Any) -> "Actor":
        """From a batch of the environment's observations."""
        if (memory := memory_in(policy.observation_space)) is not None:
            count = len(next(iter(observations.values())) if isinstance(observations, dict) else observations)
            observations, _ = memory.recall(observations, memory.blank(count), np.ones(count, dtype=bool))
        obs, _ = policy.obs_to_tensor(observations)
        with th.no_grad():
            actions = policy(obs, deterministic=True)[0]
        return cls(policy, obs, as_evaluated(actions))

    def describes(self, policy: ActorCriticPolicy) -> bool:
        """False once parameters have been frozen, thawed or replaced."""
        return self._trainable == _trainable_ids(policy)

    def log_prob(self, obs: PyTorchObs, actions: th.Tensor, masks: th.Tensor | None = None) -> th.Tensor:
        with portable_kernels(self.policy):
            return evaluate(self.policy, obs, actions, masks)

    def distribution(self, obs: PyTorchObs, actions: th.Tensor, masks: th.Tensor | None = None) -> Any:
        """The torch distribution of actions, or a list of them. It needs ``shows_distribution``."""
        with portable_kernels(self.policy):
            return distribution_of(self.policy, obs, actions, masks).distribution

    def gradient(self, output: th.Tensor, weights: th.Tensor, create_graph: bool = False) -> th.Tensor:
        """The gradient of ``weights . output``, as one vector. The graph is kept."""
        if not output.requires_grad:
            return th.zeros_like(self.vector())
        return self.flatten(
            th.autograd.grad(output, self.parameters, weights, True, create_graph, allow_unused=True, materialize_grads=True)
        )

    @staticmethod
    def flatten(tensors: Sequence[th.Tensor]) -> th.Tensor:
        return th.cat([tensor.reshape(-1) for tensor in tensors])

    def vector(self) -> th.Tensor:
        return self.flatten(self.parameters).detach()

    def plus(self, step: th.Tensor) -> dict[nn.Parameter, th.Tensor]:
        """``theta + step``, in the parameters' shapes."""
        pieces = zip(self.parameters, step.split(self.sizes), strict=True)
        return {parameter: parameter.data + piece.view_as(parameter) for parameter, piece in pieces}

    def moved(self, step: th.Tensor) -> AbstractContextManager[None]:
        """Try ``theta + step``."""
        return substituting(self.plus(step))

    def move(self, step: th.Tensor) -> None:
        with th.no_grad():
            for parameter, piece in zip(self.parameters, step.split(self.sizes), strict=True):
                parameter.add_(piece.view_as(parameter))
