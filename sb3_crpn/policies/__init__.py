"""SB3's actor-critic policies, and the paper's two. Saved models refer to these classes by this module's name."""

import copy
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common import policies
from stable_baselines3.common.distributions import DiagGaussianDistribution, Distribution
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from sb3_crpn.policies.distributions import MixedDistribution
from sb3_crpn.policies.memory import TRACES, memory_in
from sb3_crpn.policies.prediction import Predicting
from sb3_crpn.policies.scaling import scaling_of
from sb3_crpn.policies.shapes import Mixed

__all__ = ["CnnPolicy", "LinearPolicy", "MlpPolicy", "MultiInputPolicy", "SoftmaxMlpPolicy"]

VALUE_HEAD_GAIN = 0.1  # a critic that starts nearly flat has fewer random slopes to unlearn


class _ScaledPolicy(Predicting, policies.ActorCriticPolicy):  # type: ignore[misc]
    """Has its scaling from birth, so that ``policy.save`` and ``load`` work without an algorithm."""

    def _build(self, lr_schedule: Schedule) -> None:
        if isinstance(self.action_space, Mixed):
            self.action_dist = MixedDistribution(self.action_space)
        super()._build(lr_schedule)
        self.value_net.weight.data *= VALUE_HEAD_GAIN
        self._adapt()
        # The critic takes many small steps, whose cost is mostly the optimizer's overhead unless it is fused
        fused = self.optimizer_class is th.optim.Adam and set(self.optimizer_kwargs) <= {"eps"}
        options: dict[str, Any] = self.optimizer_kwargs | dict(lr=lr_schedule(1)) | (dict(fused=True) if fused else {})
        self.optimizer = self.optimizer_class(self.parameters(), **options)
        scaling_of(self)

    def _adapt(self) -> None:
        """Change the networks that SB3 built."""

    def obs_to_tensor(self, observation: Any) -> tuple[PyTorchObs, bool]:
        self._check_traces(observation)
        return super().obs_to_tensor(observation)

    def predict_values(self, obs: PyTorchObs, *states: Any, **named_states: Any) -> th.Tensor:
        self._check_traces(obs, *states, *named_states)
        return super().predict_values(obs)

    def get_distribution(self, obs: PyTorchObs, *states: Any, **named_states: Any) -> Distribution:
        self._check_traces(obs, *states, *named_states)
        return super().get_distribution(obs)

    def _check_traces(self, obs: Any, *states: Any) -> None:
        if states or (memory_in(self.observation_space) and not (isinstance(obs, dict) and TRACES in obs)):
            raise ValueError(
                "This policy takes no LSTM states. With memory=True, the traces are part of the observation that its networks "
                "take, as in model.rollout_buffer.observations. To act, use model.predict(obs, state, episode_start)."
            )


class MlpPolicy(_ScaledPolicy):
    """SB3's ``ActorCriticPolicy``."""


class CnnPolicy(_ScaledPolicy, policies.ActorCriticCnnPolicy):
    """SB3's ``ActorCriticCnnPolicy``."""


class MultiInputPolicy(_ScaledPolicy, policies.MultiInputActorCriticPolicy):
    """SB3's ``MultiInputActorCriticPolicy``."""


class LinearPolicy(_ScaledPolicy):
    """The paper's linear policy: no hidden layer, no bias, and zero weights at the start."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, lr_schedule: Schedule, **kwargs: Any):
        kwargs.setdefault("net_arch", dict(pi=[], vf=[64, 64]))
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)

    def _adapt(self) -> None:
        assert isinstance(self.action_net, nn.Linear)
        self.action_net.register_parameter("bias", None)
        nn.init.zeros_(self.action_net.weight)


class _Softmax(nn.Softmax):
    def __init__(self) -> None:
        super().__init__(dim=-1)


class SoftmaxMlpPolicy(_ScaledPolicy):
    """
    The paper's network: softmax hidden activations and, for Box actions, a tanh mean and a second network
    for the log standard deviation, which is clipped to [-20, 2]. Weights start as in ``torch.nn.Linear``.
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, lr_schedule: Schedule, **kwargs: Any):
        defaults: dict[str, Any] = dict(activation_fn=_Softmax, ortho_init=False)
        super().__init__(observation_space, action_space, lr_schedule, **(defaults | kwargs))

    def _adapt(self) -> None:
        if isinstance(self.action_dist, MixedDistribution):
            raise ValueError("SoftmaxMlpPolicy cannot give both amounts and choices. Use MlpPolicy.")
        if isinstance(self.action_dist, DiagGaussianDistribution):
            del self.log_std
            self.log_std_net = copy.deepcopy(nn.Sequential(*self.mlp_extractor.policy_net, self.action_net))
            for layer in self.log_std_net:
                if isinstance(layer, nn.Linear):
                    layer.reset_parameters()

    def get_distribution(self, obs: PyTorchObs, *states: Any, **named_states: Any) -> Distribution:
        self._check_traces(obs, *states, *named_states)
        if not isinstance(self.action_dist, DiagGaussianDistribution):
            return super().get_distribution(obs)
        features = policies.BaseModel.extract_features(self, obs, self.pi_features_extractor)
        mean = self.action_net(self.mlp_extractor.forward_actor(features)).tanh()
        return self.action_dist.proba_distribution(mean, (self.log_std_net(features) + self.log_std_init).clamp(-20, 2))

    def forward(self, obs: th.Tensor, deterministic: bool = False) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        distribution = self.get_distribution(obs)
        actions = distribution.get_actions(deterministic)
        log_prob = distribution.log_prob(actions)
        return actions.reshape((-1, *self.action_space.shape)), self.predict_values(obs), log_prob  # type: ignore[misc]

    def evaluate_actions(self, obs: PyTorchObs, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        distribution = self.get_distribution(obs)
        return self.predict_values(obs), distribution.log_prob(actions), distribution.entropy()
