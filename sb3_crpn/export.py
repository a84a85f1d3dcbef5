"""A policy as an ONNX file."""

import copy
import os
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.policies.actor import uncompiled
from sb3_crpn.policies.distributions import choice_sizes, distribution_of
from sb3_crpn.policies.moments import parts_of
from sb3_crpn.rollouts.batch import to_tensor


class _Deterministic(th.nn.Module):
    """``predict(deterministic=True)``, from a flat list of tensors."""

    def __init__(self, policy: ActorCriticPolicy):
        super().__init__()
        self.policy, self.keys = policy, list(parts_of(policy.observation_space))

    def forward(self, *inputs: th.Tensor) -> th.Tensor:
        obs: Any = inputs[0] if self.keys == [None] else dict(zip(self.keys, inputs, strict=False))
        if len(inputs) > len(self.keys):
            return distribution_of(self.policy, obs, masks=inputs[-1]).mode()
        space, actions = self.policy.action_space, self.policy._predict(obs, deterministic=True)
        actions = actions.reshape(-1, *space.shape or ())
        if isinstance(space, spaces.Box):
            return actions.clamp(*(to_tensor(bound.astype(np.float32), actions.device) for bound in (space.low, space.high)))
        return actions


def export_onnx(model: BaseAlgorithm | ActorCriticPolicy, path: str | os.PathLike[str], *, use_masking: bool = False) -> None:
    """
    Write ``predict(deterministic=True)`` as one ONNX file, with the scaling of observations and actions and the clipping.
    It takes a batch of any size, as "observation" or under each key of a Dict, and gives "action". Floats are float32.

    :param model: A model, or its policy. A ``VecNormalize`` around its environment is not part of it.
    :param use_masking: Add a boolean input, "action_masks"
    """
    policy = uncompiled(model.policy if isinstance(model, BaseAlgorithm) else model)
    policy.set_training_mode(False)
    parts = parts_of(copy.deepcopy(policy.observation_space))
    inputs = {key or "observation": to_tensor(np.array([part.sample()] * 2), policy.device) for key, part in parts.items()}
    if use_masking:
        if not (size := sum(choice_sizes(policy.action_space))):
            raise ValueError(f"use_masking=True needs discrete actions, not {policy.action_space}. Leave it out.")
        inputs["action_masks"] = th.ones(2, size, dtype=th.bool, device=policy.device)
    try:
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise ImportError('export_onnx needs onnxscript. In a clone of sb3-crpn, run: pip install ".[onnx]"') from error
    # Checking a distribution's arguments branches on their values
    validating, shown = th.distributions.Distribution._validate_args, dict(vars(policy.action_dist))
    th.distributions.Distribution.set_default_validate_args(False)
    try:
        th.onnx.export(
            _Deterministic(policy).eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=["action"],
            dynamic_shapes=(tuple({0: th.export.Dim.DYNAMIC} for _ in inputs),),
            dynamo=True,
            external_data=False,
            verbose=False,
        )
    finally:
        th.distributions.Distribution.set_default_validate_args(validating)
        policy.action_dist.__dict__ = shown  # tracing leaves placeholders there, which cannot be copied or pickled
