"""A policy as an ONNX file."""

import copy
import os
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_crpn.policies.actor import uncompiled
from sb3_crpn.policies.distributions import distribution_of
from sb3_crpn.policies.memory import memory_in
from sb3_crpn.policies.scaling import scaling_of
from sb3_crpn.policies.shapes import choice_sizes, leaves_of, parts_of
from sb3_crpn.policies.structure import structure_of, unpacked_parts
from sb3_crpn.rollouts.batch import to_tensor
from sb3_crpn.rollouts.normalization import Normalization

_OWN_NAMES = ("action", "action_masks", "state", "episode_start", "next_state")


class _Deterministic(th.nn.Module):
    """``predict(deterministic=True)``, from a flat list of tensors: the observation's parts, and then those of ``extras``."""

    def __init__(self, policy: ActorCriticPolicy, keys: list[str | None], extras: list[str], normalizer: VecNormalize | None):
        super().__init__()
        self.policy, self.keys, self.extras = policy, keys, extras
        moments: Any = {} if normalizer is None else normalizer.obs_rms
        self.units = {
            key: (each.mean.tolist(), np.sqrt(each.var + normalizer.epsilon).tolist(), float(normalizer.clip_obs))
            for key, each in (moments if isinstance(moments, dict) else {None: moments}).items()
            if normalizer is not None
        }

    def _normalized(self, key: str | None, x: th.Tensor) -> th.Tensor:
        if key not in self.units:
            return x
        (mean, deviation, clip), x = self.units[key], x.float()
        return ((x - x.new_tensor(mean)) / x.new_tensor(deviation)).clamp(-clip, clip)

    def forward(self, *inputs: th.Tensor) -> tuple[th.Tensor, ...]:
        parts = {key: self._normalized(key, x) for key, x in zip(self.keys, inputs, strict=False)}
        extras = dict(zip(self.extras, inputs[len(self.keys) :], strict=True))
        obs: Any = parts.get(None, parts)
        if (memory := memory_in(self.policy.observation_space)) is None:
            return self._in_parts(self._act(obs, extras.get("action_masks")))
        seen, state = memory.recall(obs, extras["state"], extras["episode_start"], th)
        actions = self._act(seen, extras.get("action_masks"))
        return *self._in_parts(actions), memory.remember(obs, actions, state, th)

    def _in_parts(self, actions: th.Tensor) -> tuple[th.Tensor, ...]:
        space = self.policy.action_space
        return (actions,) if structure_of(space) is None else tuple(unpacked_parts(space, actions))

    def _act(self, obs: Any, masks: th.Tensor | None) -> th.Tensor:
        space = self.policy.action_space
        actions = (
            self.policy._predict(obs, deterministic=True)
            if masks is None
            else distribution_of(self.policy, obs, masks=masks).mode()
        )
        actions = actions.reshape(-1, *space.shape or ())
        if not isinstance(space, spaces.Box):
            return actions
        low, high = (to_tensor(bound.astype(np.float32), actions.device) for bound in (space.low, space.high))
        return (low + (actions + 1) / 2 * (high - low) if self.policy.squash_output else actions).clamp(low, high)


def _normalizer(model: BaseAlgorithm) -> VecNormalize | None:
    """The wrapper that changes the model's observations, if there is one."""
    wrapper, remedy = model.get_vec_normalize_env(), "Or export model.policy, and normalize its input yourself."
    if wrapper is None and getattr(model, "_normalized", False):
        raise ValueError(
            "This model was trained under VecNormalize, whose statistics are not in its file. Load it with the environment "
            f"that VecNormalize.load gives. {remedy}"
        )
    if wrapper is None or not wrapper.norm_obs:
        return None
    if not Normalization(wrapper, uncompiled(model.policy).observation_space).is_whole:
        raise ValueError(
            f"A wrapper reshapes the observations after VecNormalize. Train with VecNormalize outermost. {remedy}"
        )
    return wrapper


def _name_inputs(graph: Any, names: list[str]) -> None:
    """The exporter names other values after their operations and weights, as a key may be named too."""
    for value in [*graph.initializers.values(), *(each for node in graph.all_nodes() for each in node.outputs)]:
        if value.name in names:
            value.name = f"inner {value.name}"
    for value, name in zip(graph.inputs, names, strict=True):
        value.name = name


def export_onnx(
    model: BaseAlgorithm | ActorCriticPolicy, path: str | os.PathLike[str], *, use_masking: bool | None = None
) -> None:
    """
    Write ``predict(deterministic=True)`` as one ONNX file, with the scaling of observations and actions and the clipping.
    It takes a batch of any size, as "observation" or under each key of a Dict, and gives "action". Floats are float32.
    Each part of a Dict or Tuple action is an output, such as "action_price" or "action_0".
    With memory it also takes "state" and "episode_start", and gives "next_state". A key that is one of these names gains
    the prefix ``observation_``.

    :param model: A model, whose ``VecNormalize`` becomes part of the file, or only its policy
    :param use_masking: Add a boolean input, "action_masks". By default, if the model was trained under masks.
    """
    policy = uncompiled(model.policy if isinstance(model, BaseAlgorithm) else model)
    normalizer = _normalizer(model) if isinstance(model, BaseAlgorithm) else None
    policy.set_training_mode(False)
    memory, extras = memory_in(policy.observation_space), {}
    if use_masking or (use_masking is None and hasattr(policy, "unit_scaling") and scaling_of(policy).needs_masks):
        if not (size := sum(choice_sizes(policy.action_space))):
            raise ValueError(f"use_masking=True needs discrete actions, not {policy.action_space}. Leave it out.")
        extras["action_masks"] = np.ones((2, size), dtype=bool)
    if memory is not None:
        extras |= dict(state=memory.blank(2), episode_start=np.ones(2, dtype=bool))
    parts = parts_of(copy.deepcopy(policy.observation_space if memory is None else memory.observed))
    outputs = [
        "_".join(["action", *map(str, path)]) for path in leaves_of(structure_of(policy.action_space) or policy.action_space)
    ]
    names = ["observation" if key is None else "observation_" * (key in (*_OWN_NAMES, *outputs)) + key for key in parts]
    inputs = [
        to_tensor(each, policy.device)
        for each in (*(np.array([part.sample()] * 2) for part in parts.values()), *extras.values())
    ]
    try:
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise ImportError('export_onnx needs onnxscript. In a clone of sb3-crpn, run: pip install ".[onnx]"') from error
    # Checking a distribution's arguments branches on their values
    validating, shown = th.distributions.Distribution._validate_args, dict(vars(policy.action_dist))
    th.distributions.Distribution.set_default_validate_args(False)
    try:
        program: Any = th.onnx.export(
            _Deterministic(policy, list(parts), list(extras), normalizer).eval(),
            tuple(inputs),
            input_names=[f"input {index}" for index in range(len(inputs))],
            output_names=outputs + ["next_state"] * (memory is not None),
            dynamic_shapes=(tuple({0: th.export.Dim.DYNAMIC} for _ in inputs),),
            dynamo=True,
            verbose=False,
        )
    finally:
        th.distributions.Distribution.set_default_validate_args(validating)
        policy.action_dist.__dict__ = shown  # tracing leaves placeholders there, which cannot be copied or pickled
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    _name_inputs(program.model.graph, [*names, *extras])
    program.save(path, external_data=False)
